"""The op table's rows for irregular data and for resampled images. `op_table` includes them."""

import nnkit as nn
from tests.autograd.op_table import Row, T, functional, same


def torch_segments(reduction):
    def reduce(x, ids, like):
        start, ids = x.new_zeros(len(like), x.shape[1]), ids[:, None].expand_as(x)
        return start.scatter_reduce(0, ids, x, reduction, include_self=False)

    return reduce


def torch_segment_softmax(x, ids, like):
    return x.exp() / torch_segments("sum")(x.exp(), ids, like)[ids]


def segments(name, theirs):
    """The last operand lends its length as the count."""
    ours = getattr(nn, name)
    return Row(name, lambda x, ids, y: ours(x, ids, y.shape[0]), theirs, "km, k:column, n:mask")


def sizes_of(ids):
    """Of two groups: the rows with odd ids, and the rest."""
    return nn.bincount(ids % 2, minlength=2)


def torch_grouped(x, weights, ids):
    groups = x.split(T.bincount(ids % 2, minlength=2).tolist())
    return T.cat([rows @ weight for rows, weight in zip(groups, weights, strict=True)])


def grid_sample(mode, padding, align_corners):
    row = functional("grid_sample", mode, padding, align_corners, specs="mn23, m222")
    return row._replace(name=f"grid_sample {mode} {padding}")


IRREGULAR = [
    segments("segment_sum", torch_segments("sum")),
    segments("segment_mean", torch_segments("mean")),
    segments("segment_max", torch_segments("amax")),
    segments("segment_softmax", torch_segment_softmax),
    same("index_add", lambda x, i, v: x.index_add(1, i, v, alpha=2), "mn, k:column, mk"),
    Row(
        "bincount",
        lambda i, x: nn.bincount(i, minlength=x.shape[0]),
        lambda i, x: T.bincount(i, minlength=len(x)),
        "m:column, n:mask",
    ),
    Row(
        "searchsorted",
        lambda x, v: nn.searchsorted(x.cumsum(1), v, "right"),
        lambda x, v: T.searchsorted(x.cumsum(1), v, right=True),
        "mn:column, mk:column",
    ),
    Row(
        "nonzero",
        lambda x: nn.stack(nn.nonzero(x, size=x.size), 1),
        lambda x: T.nonzero_static(x, size=x.numel()),
        "mn:mask",
    ),
    Row(
        "grouped_matmul",
        lambda x, weights, ids: nn.grouped_matmul(x, weights, sizes_of(ids)),
        torch_grouped,
        "mk, 2kn, m:column",
    ),
    Row("cumprod", lambda x: nn.cumprod(x, 1), lambda x: x.cumprod(1), "mn:near one"),
    grid_sample("bilinear", "zeros", False),
    grid_sample("bicubic", "reflection", True),
    functional("unfold", 2, specs="m2n3", padding=(0, 1)),
    functional("pixel_shuffle", 2, specs="m4n2"),
]

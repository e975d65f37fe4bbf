"""The timed models, each written once for nnkit and PyTorch. `nn` and `F` are either library's."""

from itertools import pairwise
from operator import getitem


def mlp(nn, F, widths):
    pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in pairwise(widths)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def cnn(nn, F, channels, side, classes):
    layers = []
    for before, after in pairwise(channels):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        side //= 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * side * side, classes))


def resnet(nn, F, channels, classes):
    def normed(before, after, size, stride=1, groups=1):
        convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            self.strided, self.shortcut = normed(before, after, 3, 2), normed(before, after, 1, 2)
            self.depthwise = normed(after, after, 3, groups=after)
            self.pointwise = normed(after, after, 1)

        def forward(self, x):
            y = F.relu(self.depthwise(F.relu(self.strided(x))))
            return F.relu(self.pointwise(y) + self.shortcut(x))

    blocks = [Block(*pair) for pair in pairwise(channels[1:])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], classes)
    return nn.Sequential(normed(*channels[:2], 3), nn.ReLU(), *blocks, *head)


def gpt(nn, F, vocabulary, length, width, heads, depth):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            qkv = self.qkv(self.first(x)).reshape(x.shape[0], length, 3, heads, -1)
            attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
            x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(F.gelu(self.up(self.second(x)), approximate="tanh"))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

        def forward(self, ids):
            x = self.blocks(self.tokens(ids) + self.places.weight)
            return self.head(self.norm(x)).reshape(-1, vocabulary)

    return Model()


def llama(nn, F, vocabulary, length, width, heads, key_heads, hidden):
    size = width // heads

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(vocabulary, width)
            self.first, self.second, self.norm = (nn.RMSNorm(width, 1e-5) for _ in range(3))
            self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
            self.key, self.value = (
                nn.Linear(width, key_heads * size, bias=False) for _ in range(2)
            )
            self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
            self.down = nn.Linear(hidden, width, bias=False)
            self.head = nn.Linear(width, vocabulary, bias=False)
            self.rotary = nn.RotaryEmbedding(size, length)

        def forward(self, ids):
            x = self.tokens(ids)
            y = self.first(x)
            query, key, value = (
                layer(y).reshape(x.shape[0], length, -1, size).swapaxes(1, 2)
                for layer in (self.query, self.key, self.value)
            )
            attended = F.scaled_dot_product_attention(
                self.rotary(query), self.rotary(key), value, is_causal=True, enable_gqa=True
            )
            x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
            y = self.second(x)
            x = x + self.down(F.silu(self.gate(y)) * self.up(y))
            return self.head(self.norm(x)).reshape(-1, vocabulary)

    return Model()


def recurrent(nn, F, kind, features, hidden, classes):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(nn, kind)(features, hidden, batch_first=True)
            self.head = nn.Linear(hidden, classes)

        def forward(self, x):
            return self.head(self.layer(x)[0][:, -1])

    return Model()


def nnue(nn, F, features, width, classes):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.board, self.head = nn.SparseLinear(features, width), nn.Linear(2 * width, classes)

        def forward(self, sides):
            batches = [nn.SparseBatch(sides[:, n], features) for n in range(2)]
            views = [self.board(batch.to(self.board.weight.device)) for batch in batches]
            return self.head(nn.concatenate([x.clip(0, 1).square() for x in views], axis=1))

    return Model()


def table(nn, F, rows, width, fields, classes):
    tower = mlp(nn, F, (fields * width, 256, classes))
    return nn.Sequential(nn.Embedding(rows, width), nn.Flatten(), tower)


def tagger(nn, F, vocabulary, length, width, heads, depth, classes):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
            layer = nn.TransformerEncoderLayer
            self.layers = nn.Sequential(
                *(layer(width, heads, 4 * width, 0.0, batch_first=True) for _ in range(depth))
            )
            self.head = nn.Linear(width, classes)

        def forward(self, ids):
            x, padding = self.tokens(ids) + self.places.weight[: ids.shape[1]], ids == 0
            for layer in self.layers:
                x = layer(x, src_key_padding_mask=padding)
            return self.head(x).reshape(-1, classes)

    return Model()


def gat(nn, F, features, width, heads, depth, classes):
    take = getattr(nn, "index_select", getitem)  # in PyTorch, `x[rows]` has a slow gradient

    def totals(values, rows, count):
        return nn.scatter_add(nn.zeros((count, values.shape[1])), rows[:, None], values, axis=0)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Linear(width, width)
            self.sender, self.receiver = (nn.Linear(width, heads, bias=False) for _ in range(2))

        def forward(self, x, sources, targets):
            nodes, values = x.shape[0], self.value(x)
            scores = take(self.sender(values), sources) + take(self.receiver(values), targets)
            scores = F.leaky_relu(scores, 0.2)
            weights = (scores - scores.detach().max()).exp()
            weights = weights / take(totals(weights, targets, nodes), targets)
            messages = take(values, sources).reshape(-1, heads, width // heads) * weights[..., None]
            return x + F.elu(totals(messages.reshape(-1, width), targets, nodes))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(features, width), nn.Linear(width, classes)
            self.layers = nn.Sequential(*(Attention() for _ in range(depth)))

        def forward(self, graphs):
            x, sources, targets, graph_ids, sizes = graphs
            x = self.embed(x)
            for layer in self.layers:
                x = layer(x, sources, targets)
            return self.head(totals(x, graph_ids, sizes.shape[0]) / sizes[:, None])

    return Model()


def acoustic(nn, F, bands, width, classes):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Conv1d(n, width, 3, 2, 1) for n in (bands, width))
            self.gru, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, classes)

        def forward(self, x):
            x = F.relu(self.second(F.relu(self.first(x))))
            return self.head(self.gru(x.swapaxes(1, 2))[0]).reshape(-1, classes)

    return Model()


def pooled_cnn(nn, F, channels, classes):
    def normed(before, after, stride=1):
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        return convolution, nn.BatchNorm2d(after), nn.ReLU()

    layers = [*normed(*channels[:2], stride=2)]
    for pair in pairwise(channels[1:]):
        layers += [*normed(*pair), nn.MaxPool2d(2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], classes)
    return nn.Sequential(*layers, *head)

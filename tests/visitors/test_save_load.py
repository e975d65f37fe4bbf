import ast
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import nnkit as nn
from nnkit import errors
from tests.helpers import (
    Classifier,
    Holder,
    assert_equal,
    batch,
    fingerprint,
    tied_pair,
    training_step,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_refused(tree, path, message, **options):
    before = fingerprint([tree, nn.rng])
    with pytest.raises(errors.CheckpointError, match=message):
        nn.load(tree, path, **options)
    assert fingerprint([tree, nn.rng]) == before


def test_an_empty_model_loads_everything(path):
    model = Classifier().build(0)
    model(batch()[0])
    model.temperature = 0.1
    model.save(path)
    twin = Classifier()
    report = nn.load(twin, path)
    assert fingerprint(twin) == fingerprint(model)
    assert report == nn.LoadReport(
        loaded=nn.visitors.names(model), changed_scalars={"temperature": (1.0, 0.1)}
    )


def test_equal_state_gives_equal_bytes(path, tmp_path):
    parts = {"a": Classifier().build(0), "b": nn.State(x=1)}
    nn.save(parts, path, metadata={"k": "1", "j": "2"})
    nn.save(dict(reversed(parts.items())), tmp_path / "other", metadata={"j": "2", "k": "1"})
    assert path.read_bytes() == (tmp_path / "other").read_bytes()


def test_scalars_keep_their_types_and_values(path):
    values = {"a": 0.1, "b": True, "c": 2**53 + 1, "d": 'é\n"', "e": math.inf, "f": 3.0}
    nn.save(nn.State(**values), path)
    state = nn.State(a=0.0, b=False, c=0, d="", e=0.0, f=0.0)
    nn.load(nn.visitors.convert(state, "bfloat16"), path)
    assert repr(vars(state)) == repr(values)


def test_load_casts_to_each_field(path):
    model = Classifier().build(0)
    model.save(path)
    served = Classifier().to("bfloat16")
    assert nn.load(served, path).cast == nn.visitors.names(model)
    assert fingerprint(served) == fingerprint(model.to("bfloat16"))


def test_an_empty_model_is_not_saved(path):
    with pytest.raises(errors.EmptyFieldError, match=r"'layers\.0\.weight'"):
        Classifier().save(path)
    assert not list(path.parent.iterdir())


def test_a_foreign_file_leaves_scalars_and_starts_streams(path):
    safetensors.numpy.save_file(Classifier().build(0).state_dict(), path)
    model = Classifier()
    model.temperature = 2.0
    assert model.load(path).temperature == 2.0
    assert not model.dropout.stream.is_empty


def test_a_buffer_that_is_not_persistent_is_made_by_its_rule(path):
    def make():
        table = nn.Buffer((3,), lambda rng, shape: np.arange(3), persistent=False)
        return Holder(layer=nn.Linear(1, 1), table=table)

    make().build(0).save(path)
    assert "table" not in safetensors.numpy.load_file(path)
    assert_equal(make().load(path).table, [0, 1, 2])


@pytest.mark.parametrize("names", [["encoder"], ["decoder"], ["encoder", "decoder"]])
def test_a_tie_loads_from_either_name_or_both(names, path):
    weight, bias = np.eye(3, dtype="float32"), np.zeros(3, "float32")
    arrays = {"encoder.bias": bias, "decoder.bias": bias} | {f"{n}.weight": weight for n in names}
    nn.checkpoint.write(path, arrays)
    assert_equal(tied_pair().load(path).decoder.weight, weight)


def test_a_tie_that_differs_in_the_file_is_refused_and_the_reverse_loads(path):
    untied = Holder(encoder=nn.Linear(3, 3), decoder=nn.Linear(3, 3)).build(0)
    untied.save(path)
    assert_refused(tied_pair(), path, "'encoder.weight' and 'decoder.weight'")
    tied_pair().build(1).save(path)
    assert_equal(untied.load(path).decoder.weight, untied.encoder.weight)


def test_a_prefix_is_refused_with_the_rename_that_fits(path):
    model = Classifier().build(0)
    nn.save({"model": model}, path)
    assert_refused(Classifier(), path, r"rename=\{'\^model\\\\\.': ''\}")
    assert fingerprint(Classifier().load(path, rename={r"^model\.": ""})) == fingerprint(model)
    assert_refused(Classifier(), path, "turns both", rename={r"\d": "0"})


def test_every_mismatch_is_listed_and_skip_builds_the_head(path):
    source = Classifier(classes=10).build(0)
    source.save(path)
    model = Classifier(classes=3)
    assert_refused(model, path, r"(?s)'head.weight' has shape \(3, 8\).*'head.bias' has shape")
    assert nn.load(model, path, skip="head").skipped == ["head.weight", "head.bias"]
    assert_equal(model.layers[1].weight, source.layers[1].weight)
    assert not model.head.weight.is_empty


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"w": np.array([1e5], "float32")}, "does not fit float16"),
        ({"w": np.array([1], "int8")}, "int8 is stored"),
        ({"w": np.ones(1), "extra": np.ones(1)}, "unexpected: 'extra'"),
        ({"v\x1b[2J": np.ones(1)}, r"missing: 'w'\n  unexpected: 'v\\x1b"),
    ],
)
def test_what_does_not_fit_is_refused(stored, message, path):
    nn.checkpoint.write(path, stored)
    assert_refused(Holder(w=nn.Parameter.of([0.0], "float16")), path, message)


def test_allow_unexpected(path):
    nn.save({"model": nn.Linear(1, 1).build(0), "run": nn.State(epoch=1)}, path)
    report = nn.load({"model": nn.Linear(1, 1)}, path, allow_unexpected="run")
    assert report.unexpected == ["run.epoch"]


def test_only_is_strict_inside_and_leaves_the_rest(path):
    source = Classifier().build(0)
    source.save(path, only="head")
    model = Classifier()
    assert_refused(model, path, "missing: 'norm.eps'", only=["head", "norm"])
    assert_equal(model.load(path, only="head").head.weight, source.head.weight)
    assert model.norm.weight.is_empty


def test_a_damaged_tensor_changes_nothing(path):
    Classifier().build(0).save(path)
    damaged = bytearray(path.read_bytes())
    damaged[-1] ^= 1
    path.write_bytes(damaged)
    assert_refused(Classifier().build(1), path, "'norm.weight' fails its checksum")


def test_a_resumed_run_is_bit_identical(path, mode):
    def start():
        model = Classifier()
        optimizer = nn.optim.AdamW(model, lambda step: 0.05 / (1 + step))
        run = {"model": model, "optimizer": optimizer, "run": nn.State(step=0)}
        return run, mode(training_step(model, optimizer))

    def train(run, step, until):
        while run["run"].step < until:
            step(*batch(run["run"].step))
            run["run"].step += 1

    unbroken, step = start()
    unbroken["model"].build(0)
    train(unbroken, step, 23)
    nn.save(unbroken, path)
    train(unbroken, step, 40)

    resumed, step = start()
    nn.load(resumed, path)
    train(resumed, step, 40)
    assert fingerprint(resumed) == fingerprint(unbroken)


@pytest.mark.parametrize("loose", [7, [0.5], np.random.default_rng(0)])
def test_a_plain_value_beside_the_model_is_refused_not_dropped(loose, path):
    model = nn.Linear(1, 1).build(0)
    nn.save({"model": model}, path)
    for use in (nn.save, nn.load):
        with pytest.raises(errors.StructureError, match=r"'epoch.*nn\.State"):
            use({"model": model, "epoch": loose}, path)


@pytest.mark.parametrize("options", [{"only": []}, {"skip": "tail"}, {"allow_unexpected": "tail"}])
def test_a_selection_of_nothing_is_refused(options, path):
    Classifier().build(0).save(path)
    with pytest.raises(errors.ArgumentError, match="nothing"):
        Classifier().load(path, **options)


def test_a_buffer_that_is_not_persistent_does_not_outlive_a_load(path):
    model = Holder(cache=nn.Buffer.of(0.0, persistent=False))
    model.save(path)
    model.cache.assign(5)
    assert_equal(model.load(path).cache, 0)


def test_saving_holds_the_random_state_that_follows_it(path):
    tree = {"rng": nn.rng, "dropout": nn.Dropout()}
    nn.save(tree, path)
    saved = fingerprint(tree)
    nn.load(tree, path)
    assert fingerprint(tree) == saved


@pytest.mark.parametrize("name", ["x.npz", "x.pt", "folder/", "x.safetensors.index.json"])
def test_a_whole_run_passes_through_every_format(name, tmp_path):
    def start():
        model = Classifier()
        return {"model": model, "optimizer": nn.optim.AdamW(model), "pair": tied_pair()}

    run = nn.visitors.build(start(), 0)
    training_step(run["model"], run["optimizer"])(*batch())
    nn.save(run, f"{tmp_path}/{name}", max_shard_size=500 if name.endswith(("/", "json")) else None)
    nn.load(twin := start(), f"{tmp_path}/{name}")
    assert fingerprint(twin) == fingerprint(run)


def is_mapped(field, path):
    address = field._data.ctypes.data
    with open("/proc/self/maps") as table:
        ranges = [line.split()[0].split("-") for line in table if str(path) in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_a_mapped_model_trains_and_saves_without_harm(suffix, path, mode):
    path = path.with_suffix(suffix)
    (original := Classifier().build(0)).save(path)
    mapped, idle = (Classifier().load(path, mmap=True) for _ in range(2))
    assert all(is_mapped(field, path) for _, field in nn.walk(mapped))
    before, state = path.read_bytes(), fingerprint(original)
    for model in (mapped, original):
        step = mode(training_step(model, nn.optim.AdamW(model, 0.1)))
        for seed in range(3):
            step(*batch(seed))
    assert fingerprint(mapped) == fingerprint(original) != state
    assert path.read_bytes() == before
    mapped.save(path)
    assert fingerprint(idle) == state
    assert fingerprint(Classifier().load(path)) == fingerprint(mapped) == fingerprint(original)


@pytest.mark.parametrize("mmap", [False, True])
def test_fields_that_load_one_tensor_do_not_share_memory(mmap, path):
    tied_pair().build(0).save(path)
    untied = Holder(encoder=nn.Linear(3, 3), decoder=nn.Linear(3, 3)).load(path, mmap=mmap)
    assert not np.shares_memory(untied.encoder.weight._data, untied.decoder.weight._data)


def test_expanded_ties_are_there_for_other_readers(path):
    (model := tied_pair().build(0)).save(path, expand_ties=True)
    arrays = safetensors.numpy.load_file(path)
    assert_equal(arrays["decoder.weight"], arrays["encoder.weight"])
    assert arrays.keys() == nn.visitors.state_dict(model, expand_ties=True).keys()
    assert fingerprint(tied_pair().load(path)) == fingerprint(model)


def test_transforms_apply_in_order_to_the_models_names(path):
    weight = np.arange(6, dtype="float32").reshape(2, 3)
    nn.checkpoint.write(path, {"fc.kernel": weight, "fc.bias": np.ones(3, "int8")})
    model, rename = Holder(fc=nn.Linear(2, 3)).to("float16"), {"kernel": "weight"}
    assert_refused(model, path, "transpose it with transform=", rename=rename)
    transform = {"*.weight": np.transpose, "fc": lambda x: x[::-1] * 0.5}
    model.load(path, rename=rename, transform=transform)
    assert_equal(model.fc.weight, weight.T[::-1] / 2)
    assert model.fc.bias.dtype == "float16"
    assert_refused(model, path, "its transform gives", rename=rename, transform={"fc": np.ravel})


def test_a_dry_run_reports_everything_and_changes_nothing(path):
    ones = np.ones(2, "float32")
    nn.checkpoint.write(path, {"a": ones, "shape": ones[:1], "big": ones * 1e5, "extra": ones})
    model = Holder(**{x: nn.Parameter.of([0, 0], "float16") for x in ("a", "shape", "big", "lost")})
    before = fingerprint([model, nn.rng])
    report = nn.load(model, path, dry_run=True)
    assert (report.loaded, report.cast, report.missing) == (["a"], ["a"], ["lost"])
    assert (list(report.mismatched), report.unexpected) == (["shape", "big"], ["extra"])
    assert not report.ok
    assert nn.load(model, path, only="a", dry_run=True).ok
    assert fingerprint([model, nn.rng]) == before
    with pytest.raises(errors.CheckpointError) as refusal:
        model.load(path)
    assert refusal.value.report.missing == ["lost"]


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("^", "module._orig_mod.", r"rename={'^module\\._orig_mod\\.': ''}"),
        (r"^net\.", "", "rename={'^': 'net.'}"),
        (r"^net\.", "bert.", r"rename={'^bert\\.': 'net.'}"),
        (r"head\.", "fc.", r"rename={'^net\\.fc\\.': 'net.head.'}"),
        (r"norm\.weight", "norm.weights", "'net.norm.weights' for 'net.norm.weight'"),
    ],
)
def test_a_refusal_suggests_what_would_fit(old, new, advice, path):
    state = Holder(net=Classifier()).build(0).state_dict()
    nn.checkpoint.write(path, {re.sub(old, new, name): x for name, x in state.items()})
    assert_refused(Holder(net=Classifier()), path, re.escape(advice))


def test_every_overflow_is_listed(path):
    nn.checkpoint.write(path, {"a": np.array([1e5]), "b": np.array([300]), "c": np.array([-1])})
    fields = {
        x: nn.Buffer.of([0], dtype)
        for x, dtype in zip("abc", ["float16", "int8", "uint64"], strict=True)
    }
    assert_refused(fields, path, "(?s)'a' holds 100000.*'b' holds 300.*'c' holds -1")


def test_a_state_dict_of_any_kind_of_array_is_copied():
    values = np.arange(4.0, dtype="float32")
    given = [values, values.astype(">f8"), values.tolist(), nn.tensor(values), values[::-1][::-1]]
    fields = [nn.Parameter((4,), nn.init.zeros) for _ in given]
    nn.visitors.load_state_dict(fields, {str(n): x for n, x in enumerate(given)})
    values[:] = 0
    for field in fields:
        assert_equal(field, [0, 1, 2, 3])
        assert field.dtype == "float32"


MEASURED = """
import re, sys, nnkit as nn
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
load, tree = nn.load, {"x": nn.Parameter((2500, 4000), nn.init.zeros)}  # imports what they need
before = peak()
load(tree, sys.argv[1])
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory")
@pytest.mark.parametrize("stored", ["float32", "float64"])
def test_loading_needs_little_more_than_the_model(stored, path):
    nn.checkpoint.write(path, {"x": np.broadcast_to(np.ones((), stored), (2500, 4000))})
    assert 30e6 < int(subprocess.check_output([sys.executable, "-c", MEASURED, path])) < 56e6


def test_a_save_refuses_a_compiled_function_and_metadata_that_is_no_mapping(path):
    model = nn.Linear(2, 2).build(0)
    with pytest.raises(errors.CompileError, match="save outside"):
        nn.compile(lambda: model.save(path))()
    with pytest.raises(errors.DTypeError, match="expected metadata such as"):
        model.save(path, metadata=["note"])
    assert not path.exists()


def test_a_dry_run_through_a_module_raises_for_a_misfit(path):
    nn.Linear(2, 3).build(0).save(path)
    assert nn.Linear(2, 3).load(path, dry_run=True).weight.is_empty
    with pytest.raises(errors.CheckpointError, match="'bias' has shape") as caught:
        nn.Linear(2, 4).load(path, dry_run=True)
    assert list(caught.value.report.mismatched) == ["weight", "bias"]
    with pytest.raises(errors.CheckpointError, match="missing"):
        nn.Linear(2, 4).load_state_dict({}, dry_run=True)


def run_of(**layers):
    model = Holder(**layers)
    return {"model": model, "optimizer": nn.optim.Adam(model)}


def test_the_rename_that_is_suggested_for_a_run_carries_the_optimizer_along(path):
    nn.save(nn.visitors.build(run_of(table=nn.Embedding(9, 2), top=nn.Linear(2, 1)), 0), path)
    run = run_of(scorer=nn.Linear(2, 1), ids=nn.Embedding(9, 2))
    for rename in ({}, {r"^model\.table": "model.ids", r"^model\.top": "model.scorer"}):
        advice = nn.load(run, path, rename=rename, dry_run=True).problem.splitlines()[-1]
        rename |= ast.literal_eval(re.search("{.*}", advice)[0])
        report = nn.load(run, path, rename=rename)
        assert "optimizer.state.ids.weight.exp_avg" in report.loaded
        assert not report.skipped


def test_no_rename_is_suggested_that_could_swap_two_tensors(path):
    Holder(users=nn.Embedding(9, 2), items=nn.Embedding(9, 2)).build(0).save(path)
    model = Holder(left=nn.Embedding(9, 2), right=nn.Embedding(9, 2))
    assert "rename={" not in nn.load(model, path, dry_run=True).problem
    first, second, third = (nn.Linear(2, 2) for _ in range(3))
    nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third).build(0).save(path)
    assert_refused(nn.Sequential(first, second, third), path, "numbered differently")  # not 4 to 1


def test_a_run_does_not_resume_with_a_new_stream_for_a_renamed_layer(path):
    old = nn.visitors.build(run_of(top=nn.Linear(2, 1), drop=nn.Dropout()), 0)
    nn.save(old, path)
    new = run_of(top=nn.Linear(2, 1), noise=nn.Dropout())
    with pytest.raises(errors.CheckpointError, match=r"missing: 'model\.noise\.stream'"):
        nn.load(new, path)
    assert nn.load(new["model"], path, key="model").unexpected == ["drop.stream"]  # just weights
    assert nn.load(run_of(top=nn.Linear(2, 1)), path).ok
    nn.load(new, path, rename={"drop": "noise"})
    assert new["model"].noise.stream.tolist() == old["model"].drop.stream.tolist()


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run.pt", "run.index.json"])
def test_a_key_reads_one_part_of_any_format(name, tmp_path):
    model, path = Holder(pair=tied_pair(), net=Classifier()).build(0), tmp_path / name
    model.net.temperature = 0.5
    nn.save({"first": model.pair.encoder, "model": model, "run": nn.State(epoch=2)}, path)
    fresh = Holder(pair=tied_pair(), net=Classifier())
    assert_refused(fresh, path, "pass key='model'")
    assert_refused(fresh.net, path, r"pass key='model\.net'")
    assert fingerprint(fresh.load(path, key="model")) == fingerprint(model)
    with pytest.raises(errors.ArgumentError, match=r"under the key 'ema'; the keys are .*'model'"):
        fresh.load(path, key="ema")


def test_a_batch_norm_from_before_the_count_of_batches_loads(path):
    state = nn.BatchNorm1d(2).build().state_dict() | {"running_mean": np.ones(2, "float32")}
    del state["num_batches_tracked"]
    nn.checkpoint.write(path, state)
    assert nn.load(norm := nn.BatchNorm1d(2), path).skipped == ["num_batches_tracked"]
    assert (norm.running_mean.tolist(), int(norm.num_batches_tracked)) == ([1, 1], 0)


def test_a_callable_that_holds_weights_is_not_passed_over(path):
    class Unregistered:
        def __call__(self, x):
            return x

    layer, hiding, foreign = nn.Linear(2, 2).build(0), Unregistered(), Unregistered()
    hiding.layer, foreign.state_dict = nn.Linear(2, 2), dict
    nn.save({"layer": layer, "fast": nn.compile(layer), "f": Unregistered(), "g": len}, path)
    for model in (hiding, foreign):
        with pytest.raises(errors.StructureError, match="'model' is a plain Unregistered"):
            nn.save({"model": model, "layer": layer}, path)

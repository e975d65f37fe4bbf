"""Sends real signals at chosen moments, and has the visits and steps that are to survive them."""

import gc
import math
import signal
import sys
from contextlib import contextmanager
from itertools import count, cycle
from unittest.mock import patch

import numpy as np

import nnkit as nn
from nnkit import optim, visitors
from nnkit.core.modes import modes
from nnkit.fields.construction import construction
from tests.helpers import Holder, fingerprint


class TimeUp(Exception):
    pass


# Each signal, and what its handler raises.
SIGNALS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit, signal.SIGABRT: TimeUp}


@contextmanager
def handling(handler, numbers=SIGNALS):
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def signalled(action, moments=(), number=signal.SIGINT):
    """Runs `action` with a signal at each of `moments`, and counts its moments.

    A moment is where Python would run a handler: at the start of a function, or after a C call.
    """
    clock = count()

    def tick(frame, event, argument):
        if event in ("call", "c_return") and next(clock) in moments:
            signal.raise_signal(number)

    sys.setprofile(tick)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(clock)


def spread(start, stop, most):
    return sorted({*map(int, np.linspace(max(start, 0), stop - 1, most))})


def everything(tree):
    fields = [(name, x.requires_grad, x.resets) for name, x in nn.walk(tree)]
    modules = [
        (name, type(x), x.training, getattr(x, "statistics_frozen", None))
        for name, x in nn.walk(tree, of=nn.Module)
    ]
    return fingerprint(tree), fields, modules


def assert_all_or_nothing(make, most):
    """`make()` gives a tree and an action. It is interrupted at up to `most` moments."""

    def fail(number, frame):
        raise SIGNALS[number]

    tree, action = make()
    old = everything(tree)
    action()
    new, outcomes = everything(tree), set()
    assert new != old
    # Python drops what a handler raises in a finalizer, which pytest would report.
    with handling(fail), patch.object(sys, "unraisablehook", id):
        for span in (math.inf, max(2 * most, 300)):  # all of it, then the end, where it writes
            total = signalled(make()[1])  # which varies as caches fill
            for moment, number in zip(spread(total - span, total, most // 2), cycle(SIGNALS)):
                tree, action = make()
                was_interrupted = _is_interrupted(action, moment, number)
                state = everything(tree)
                assert state in (old, new), f"half done at moment {moment}"
                assert (construction.ids, gc.isenabled()) == (set(), True)
                outcomes.add((was_interrupted, state == new))
    assert {(True, False), (True, True)} <= outcomes


def _is_interrupted(action, moment, number):
    try:
        signalled(action, [moment], number)
    except SIGNALS[number]:  # a handler for it may go on to train or save
        assert (modes.grad_enabled, modes.trace) == (True, None)
        return True
    except nn.errors.CheckpointError as error:  # a parser takes any `Exception` for damage
        return isinstance(error.__cause__, TimeUp)
    return False


class Small(nn.Module):
    scale = nn.Scalar(float)

    def __init__(self, scale=1.0):
        self.layers = [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)]
        self.dropout, self.scale = nn.Dropout(0.5), scale


class Double(nn.Visitor):
    def visit_tensor(self, name, tensor):
        return tensor * 2

    def visit_scalar(self, name, value):
        return value * 2


def visit(name, folder):
    """A `make` for one of `VISITS`."""
    path = folder / "other.safetensors"
    Small(3.0).build(1).save(path)

    def make():
        model, other = Small(), Small(3.0).build(1)
        if name != "build":
            model.build(0)
        tree = {"model": model, "other": other}
        if name == "unfreeze":
            model.freeze()
        elif name == "freeze":
            model.norm = nn.BatchNorm1d(2).build(0)
        elif name == "merge":
            visitors.replace(model, nn.Linear, nn.LoRA).build(0)
        elif name == "EMA":
            tree["ema"] = nn.EMA(model, 0.5)
            visitors.copy_into(other, model)
        return tree, lambda: VISITS[name](path=path, **tree)

    return make


VISITS = {
    "load": lambda model, path, **_: model.load(path),
    "load_state_dict": lambda model, other, **_: model.load_state_dict(other.state_dict()),
    "to": lambda model, **_: model.to("float64"),
    "build": lambda model, **_: model.build(0),
    "reset": lambda model, **_: model.reset(2),
    "swap": lambda model, other, **_: visitors.swap(model, other),
    "copy_into": lambda model, other, **_: visitors.copy_into(other, model),
    "average": lambda model, other, **_: visitors.copy_into(visitors.average(other, model), model),
    "EMA": lambda ema, **_: ema.update(),
    "freeze": lambda model, **_: model.freeze(),
    "unfreeze": lambda model, **_: model.unfreeze(),
    "eval": lambda model, **_: model.eval(),
    "replace": lambda model, **_: visitors.replace(model, nn.Linear, nn.Residual),
    "LoRA": lambda model, **_: visitors.replace(model, nn.Linear, nn.LoRA),
    "merge": lambda model, **_: visitors.replace(model, nn.LoRA, nn.LoRA.merge),
    "own": lambda model, **_: Double().apply(model),
}

OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model, 0.1, momentum=0.9),
    "Adam": lambda model: optim.Adam(model, 0.1, amsgrad=True),
    "AdamW": lambda model: optim.AdamW(model, optim.schedules.linear(0.1, 9), clip_norm=1.0),
    "RAdam": lambda model: optim.RAdam(model, 0.1),
    "RMSprop": lambda model: optim.RMSprop(model, 0.1, momentum=0.9, centered=True),
    "Adagrad": lambda model: optim.Adagrad(model, 0.1),
    "Muon": lambda model: optim.Muon(model, 0.1),
    "Lookahead": lambda model: optim.Lookahead(optim.SGD(model, 0.1), k=2),
    "sparse": lambda model: optim.SGD(model, 0.1, momentum=0.9, touched_rows_only=True),
    "bfloat16": lambda model: optim.SGD(model.to("bfloat16"), 0.1),
    "float16": lambda model: optim.SGD(model.to("float16"), 0.1),
    "skipped": lambda model: optim.SGD(model, 0.1, on_nonfinite="skip"),
}


def step(name, wrap=lambda function: function, device="cpu"):
    """A `make` for the second step of one of `OPTIMIZERS`. It rewinds one model and optimizer."""
    tables = [nn.Embedding(4, 2, sparse=name == "sparse") for _ in range(3)]
    model = Holder(tables=tables).build(0).to(device)
    optimizer = OPTIMIZERS[name](model)
    loss = sum(table([0, 2]).square().sum() for table in tables)
    grads, tree = (loss * np.nan if name == "skipped" else loss).backward(), [model, optimizer]
    stepping = wrap(optimizer.step)
    stepping(grads)
    start = visitors.copy(tree)
    return lambda: (visitors.copy_into(start, tree), lambda: stepping(grads))

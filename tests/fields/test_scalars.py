import abc
import dataclasses
import inspect

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors


class Settings(nn.Module):
    rate = nn.Scalar(float, default=0.5)
    count = nn.Scalar(int)
    label = nn.Scalar(str, default="a")

    def __init__(self, count=1):
        self.count = count


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [("rate", 2, 2.0), ("rate", np.float32(0.25), 0.25), ("count", nn.tensor(7), 7)],
)
def test_a_scalar_reads_as_a_plain_value(name, given, stored):
    model = Settings()
    setattr(model, name, given)
    assert repr(getattr(model, name)) == repr(stored)


@pytest.mark.parametrize(("name", "given"), [("count", 1.5), ("count", True), ("label", None)])
def test_a_scalar_refuses_another_type(name, given):
    with pytest.raises(errors.DTypeError, match=f"Settings.{name}"):
        setattr(Settings(), name, given)


def test_reset_restores_what_the_whole_constructor_gave():
    class Derived(Settings):
        def __init__(self):
            super().__init__(3)
            self.count = 4

    model = Derived()
    model.count, model.rate = 9, 9.0
    assert (model.copy().reset().count, model.reset().rate) == (4, 0.5)


def test_misplaced_declarations_are_refused():
    class Unset(nn.Module):
        rate = nn.Scalar(float)

    with pytest.raises(errors.StructureError, match=r"Unset\.rate has no value"):
        Unset()
    with pytest.raises(errors.StructureError, match="in the body of Settings"):
        Settings().other = nn.Scalar(float)
    with pytest.raises(errors.StructureError, match="set on the class"):
        type("Shared", (nn.Module,), {"layers": [nn.Linear(1, 1)]})
    with pytest.raises(errors.StructureError, match="__slots__"):
        type("Slotted", (nn.Module,), {"__slots__": ("layer",)})


def test_state_holds_typed_scalars():
    state = nn.State(epoch=0, best=np.float64(0.5))
    state.epoch += 1
    assert dict(nn.walk(state, of=nn.Scalar)) == {"epoch": 1, "best": 0.5}
    with pytest.raises(errors.DTypeError):
        state.epoch = 1.5
    with pytest.raises(errors.StructureError, match="declare it"):
        state.epochs = 2


def test_modules_work_with_dataclasses_abstract_methods_and_signatures():
    class Base(nn.Module, abc.ABC):
        @abc.abstractmethod
        def forward(self, x): ...

    @dataclasses.dataclass
    class Block(Base):
        inner: nn.Linear

        def forward(self, x):
            return self.inner(x)

    assert nn.visitors.names(Block(nn.Linear(2, 2))) == ["inner.weight", "inner.bias"]
    assert list(inspect.signature(nn.Linear).parameters) == ["in_features", "out_features", "bias"]
    with pytest.raises(TypeError, match="abstract"):
        Base()

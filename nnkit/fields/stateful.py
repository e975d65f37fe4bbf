"""`Stateful`: the least that an object needs for the walker to enter it."""

from __future__ import annotations

from abc import ABCMeta
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from types import FunctionType, NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from nnkit.autograd.variable import Variable
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.core import edits
from nnkit.core.modes import modes
from nnkit.core.storage import TensorBase
from nnkit.errors import StructureError, hints
from nnkit.fields.construction import construction
from nnkit.fields.scalars import Scalar

PLAIN = frozenset({NoneType, bool, int, float, str})
_COLLECTIONS = (list, tuple, Set, deque, UserList, ValuesView)
_set_attribute = object.__setattr__


class StatefulType(ABCMeta):
    """Marks where a constructor ends, so that no subclass has to call `super().__init__()`."""

    # Only `abstractmethod` is wanted from ABCMeta, whose own check would slow every walk.
    __instancecheck__ = type.__instancecheck__

    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, value)
        edits.note()

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        edits.note()

    if not TYPE_CHECKING:  # type checkers should see each class's own constructor

        def __call__(cls, *args, **kwargs):
            instance = cls.__new__(cls, *args, **kwargs)
            unfinished, identity = construction.ids, id(instance)
            try:
                unfinished.add(identity)
                instance.__init__(*args, **kwargs)
                instance._finish()
            except TypeError as error:
                hints.explain(error)
                raise
            finally:
                unfinished.discard(identity)
            return instance

        @property
        def __signature__(cls):
            import inspect

            return inspect.signature(cls.__init__.__get__(cls))


class Stateful(metaclass=StatefulType):
    """An object whose attributes may hold fields, other such objects, and containers of them."""

    __slots__ = ("__dict__", "__weakref__", "_initial_scalars", "_traces")

    _declared_scalars: ClassVar[dict[str, Scalar[Any]]] = {}
    _initial_scalars: Mapping[str, ScalarValue]
    _traces: Any  # of compiled functions that were passed this object, so that they die with it

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        visible = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
        cls._declared_scalars = {
            name: value for name, value in visible.items() if isinstance(value, Scalar)
        }
        if vars(cls).get("__slots__"):
            raise StructureError(f"{cls.__name__} has __slots__, where no visitor looks; drop them")
        for name, value in visible.items():
            if type(value) in (FunctionType, hints.Absent):  # most are, and each import would pay
                continue
            if holds_state(value) or isinstance(value, TensorBase):
                raise StructureError(
                    f"{cls.__name__}.{name} is set on the class, where no visitor looks and every "
                    "instance would share it; assign it in __init__"
                )

    def _finish(self) -> None:
        initial = {}
        for name, scalar in self._scalars().items():
            initial[name] = vars(self).setdefault(name, scalar.default)
            if initial[name] is None:
                raise StructureError(
                    f"the Scalar {type(self).__name__}.{name} has no value; "
                    "assign it in __init__, or give it a default"
                )
        _set_attribute(self, "_initial_scalars", initial)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"_initial_scalars": self._initial_scalars}

    def _members(self) -> Iterable[tuple[str, object]]:
        """What the walker looks at, in order."""
        return self.__dict__.items()

    def _scalars(self) -> Mapping[str, Scalar[Any]]:
        """Which of the members are scalar fields."""
        return self._declared_scalars

    if not TYPE_CHECKING:  # with it, type checkers would accept any attribute

        def __setattr__(self, name, value):
            if isinstance(value, Scalar):
                raise StructureError(
                    f"declare the Scalar {name!r} in the body of {type(self).__name__}, and "
                    "assign only its value in __init__"
                )
            if id(self) in construction.ids:
                _set_attribute(self, name, value)
                return
            label = f"{type(self).__name__}.{name}"
            if _unmakes_field(vars(self).get(name), value):
                raise StructureError(
                    f"assigning to {label} would replace a field by a bare value that is never "
                    f"saved or trained; {_how_to_assign(vars(self)[name], name, value)}"
                )
            if modes.trace is not None:
                edits.forbid_while_tracing(label, _how_to_keep(value))
            _set_attribute(self, name, value)
            if construction.ids and name in getattr(self, "_initial_scalars", ()):
                self._initial_scalars = {**self._initial_scalars, name: vars(self)[name]}
            edits.note()

    def __delattr__(self, name: str) -> None:
        edits.forbid_while_tracing(f"{type(self).__name__}.{name}")
        object.__delattr__(self, name)
        edits.note()


STATE = Stateful | Variable


def _unmakes_field(old: object, new: object) -> bool:
    return isinstance(old, Variable) and new is not None and not holds_state(new)


def _how_to_assign(field: Variable, name: str, value: object) -> str:
    if not getattr(value, "requires_grad", False):
        return f"write .{name}.assign(value)"
    use = (
        f'write nn.call(layer, {{"{name}": value}}, x), or have every call compute it with '
        "nn.visitors.parametrize"
        if getattr(field, "trains", False)
        else "return the tensor from forward"
    )
    return f".{name}.assign(value) stores its numbers and cuts its gradient; to keep that, {use}"


def _how_to_keep(value: object) -> str:
    if isinstance(value, TensorBase) and not value.is_mutable:
        return "return the tensor, or assign() it to a Buffer, which cuts its gradient"
    return "change it outside, or keep the value in a Buffer and assign() to that"


def children(value: object) -> Iterable[tuple[Any, object]]:
    """By key, for the containers that a tree is made of. Anything else has none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def contents(value: Any) -> Iterable[object]:
    """What any standard container holds, whether or not a tree may be made of it."""
    if isinstance(value, SimpleNamespace):
        return vars(value).values()
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, name, None) for name in value.__dataclass_fields__]
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, _COLLECTIONS) else ()


def reachable(
    roots: Iterable[object], inside: Callable[[Any], Iterable[object]] = contents
) -> Iterator[Any]:
    """The roots and all that lies `inside` them, once each, but for numbers and strings.

    Fields and modules are not entered.
    """
    seen: dict[int, object] = {}  # it keeps them alive, so that no id comes twice
    pending = [roots]
    while pending:
        for value in pending.pop():
            if type(value) not in PLAIN and id(value) not in seen:
                seen[id(value)] = value
                yield value
                if not isinstance(value, STATE):
                    pending.append(inside(value))


def holds_state(value: object) -> bool:
    """Whether this is a field or a module, or any standard container with one inside."""
    return isinstance(value, STATE) or any(isinstance(x, STATE) for x in reachable(contents(value)))

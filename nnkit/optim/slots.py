"""An optimizer's state: for each parameter name, a slot of buffers."""

from collections.abc import Iterable, Sequence

from nnkit.autograd.variable import Variable
from nnkit.fields import init
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Buffer, Parameter
from nnkit.graph.dtypes import INT64, is_half, working_dtype
from nnkit.visitors.members import Member


class Slot(Stateful):
    """The buffers for one parameter: `step`, the rule's state, and a 16-bit weight's `master`.

    They are lazy, so a parameter that has always been frozen costs no memory and no file space.
    """

    master: Buffer

    def __init__(self, parameter: Parameter) -> None:
        self._parameter, self._resets = parameter, parameter.resets
        self.step = Buffer((), init.zeros, INT64, lazy=True)

    def _members(self) -> Iterable[tuple[str, Buffer]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Buffer)]

    def serves(self, parameter: Parameter) -> bool:
        return self._parameter is parameter and self._resets == parameter.resets

    def follow(self, state: Sequence[str], to_step: bool) -> list[Variable]:
        """Declares what is needed now, in the parameter's precision and on its device.

        Returns the fields that an update writes: the step, the parameter, the state, any master.
        """
        parameter = self._parameter
        wide = working_dtype(parameter.dtype)
        for name in (*state, "master"):
            if not hasattr(self, name):
                buffer = Buffer(parameter.shape, init.zeros, wide, full_precision=True, lazy=True)
                buffer.derivable = name == "master"
                setattr(self, name, buffer)

        needed = not self.step.is_empty or not (parameter.frozen or parameter.is_empty)
        for _, buffer in self._members():
            dtype = wide if buffer.is_floating else buffer.dtype
            if buffer.dtype != dtype or buffer.device != parameter.device:
                retyped = buffer.placeholder if buffer.is_empty else buffer.to
                buffer._write(retyped(dtype, parameter.device))
            if buffer.derivable and not is_half(parameter.dtype):
                if to_step and not buffer.is_empty:  # until then, the weight may narrow again
                    buffer._write(buffer.placeholder())
            elif needed and buffer.is_empty:
                buffer.assign(0)
        masters = [self.master] if is_half(parameter.dtype) else []
        return [self.step, parameter, *(getattr(self, name) for name in state), *masters]


class Slots(Stateful):
    """Its attributes are slots, under their parameters' dotted names."""

    def match(self, parameters: Sequence[Member]) -> list[Slot]:
        """A slot for each, tied as it is. State stays with a parameter that was renamed."""
        previous = {id(slot._parameter): slot for slot in vars(self).values()}
        slots, current = [], {}
        for parameter, names in parameters:
            slot = previous.get(id(parameter))
            slots.append(slot if slot is not None and slot.serves(parameter) else Slot(parameter))
            current.update({name or "parameter": slots[-1] for name in names})
        if current != vars(self):
            self.__dict__ = current
        return slots

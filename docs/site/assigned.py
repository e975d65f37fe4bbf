"""An extension of Griffe, which reads source, and takes `exp = _function(...)` for a variable."""

import inspect

import griffe


class AssignedFunctions(griffe.Extension):
    def on_members(self, *, obj, **_):
        if obj.path.startswith(("nnkit.autograd.", "nnkit.ops.", "nnkit.functional.")):
            for name, value in vars(griffe.dynamic_import(obj.path)).items():
                known = obj.members.get(name)
                is_assigned = known is None or isinstance(known, griffe.Attribute)
                if is_assigned and inspect.isfunction(value) and not name.startswith("_"):
                    obj.set_member(name, described(name, value, obj.is_class))


def described(name, function, is_method):
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return griffe.Function(
        name,
        parameters=griffe.Parameters(*parameters[is_method:]),
        docstring=function.__doc__ and griffe.Docstring(function.__doc__),
    )

"""What to call a user's callable in a table or a message."""

from functools import partial


def own_name(call: object) -> str:
    function = call.func if isinstance(call, partial) else call
    if getattr(function, "__name__", "") == "apply":  # An autograd Function is known by its class.
        function = getattr(function, "__self__", function)
    if type(function).__name__ == "CustomOpDef":
        return str(getattr(function, "_qualname", "op")).replace("::", ".")
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

"""An op that exists only in lowered graphs."""

from typing import Any

from fused.launch import routing, tracing
from fused.ops.base.op import Op


class RuntimeOp(Op):
    """Planned like any op, but with one result, no gradient and no place in `torch.ops`."""

    name: str

    def __init__(self) -> None:
        self.__name__ = self.name  # What FX calls the node.

    def __call__(self, *args: Any, out: Any = None) -> Any:
        """For sizes that depend on the data, where a launch cannot be planned ahead."""
        route = routing.find_route(self, args) if self.kernel(*args) else None
        if route is None:
            return self.reference(*args)
        (output,) = self.outputs(*args)
        assert output is not None
        result = output.allocate(args[0].device)
        plan = routing.make_plan(self, route.kernel, args, [output])
        route.backend.launch(plan, plan.gather([*tracing.tensors_in(args), result]))
        return result

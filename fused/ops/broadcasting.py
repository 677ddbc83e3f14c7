"""Reduces two broadcast operands to the three axes that the elementwise kernel walks."""

from collections.abc import Sequence
from itertools import groupby, product, zip_longest

from fused.launch.layout import Axis, Operand, merge_axes
from fused.launch.plan import Fields

_AXES = ("outer", "middle", "inner")
# A reduced gradient's strides along those axes, and its Reduction in csrc/elementwise/args.h.
_REDUCTIONS = {(0, 0, 1): 1, (0, 1, 0): 2, (0, 0, 0): 2}


def result_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The broadcast of two shapes, or None if they have none."""
    shape = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if _is_known(a == b) or _is_known(b == 1):
            shape.append(a)
        elif _is_known(a == 1):
            shape.append(b)
        elif a != 1 and b != 1 and a != b:
            return None
        else:
            shape.append(b if a == 1 else a)
    return tuple(reversed(shape))


def _is_known(condition: bool) -> bool:
    """True whatever the sizes. Asking a symbolic condition would tie a trace to its answer."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_reducible(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether the axes that `shape` keeps are adjacent, so that the kernel can sum the others."""
    kept = [bool(size != 1) for size, whole in zip(shape, full, strict=True) if whole != 1]
    return sum(is_kept for is_kept, _ in groupby(kept)) <= 1


def walk(result: Operand, x: Operand, y: Operand | None, reduced: Operand | None = None) -> Fields:
    """The kernel's sizes, strides and operands, copying as little as will make them fit."""
    operands = {"x": x} if y is None else {"x": x, "y": y}
    choices = [
        (operand, operand.contiguous(), operand.laid_out_as(result.shape, result.strides))
        for operand in operands.values()
    ]
    for chosen in sorted(product(*choices), key=lambda c: sum(o.size for o in c if o.copied)):
        axes = _three_axes(result, chosen if reduced is None else (*chosen, reduced))
        if axes is None:
            continue
        fields: dict[str, Operand | int] = dict(zip(operands, chosen, strict=True))
        for axis_name, axis in zip(_AXES, axes, strict=True):
            fields[axis_name] = axis.size
            for name, stride in zip(operands, axis.strides, strict=False):
                fields[f"{name}_{axis_name}"] = stride
        if reduced is not None:
            strides = (axes[0].strides[-1], axes[1].strides[-1], axes[2].strides[-1])
            if strides not in _REDUCTIONS or (reduced.size == 1 and axes[1].size > 1):
                continue
            fields["reduction"] = _REDUCTIONS[strides]
        return fields
    raise ValueError(f"no kernel sums a gradient of shape {result.shape} to {reduced}")


def _three_axes(result: Operand, operands: Sequence[Operand]) -> list[Axis] | None:
    order = sorted(range(len(result.shape)), key=lambda axis: -result.strides[axis])
    strides = [operand.strides_in(result.shape) for operand in operands]
    axes = merge_axes(
        [result.shape[axis] for axis in order], [[each[axis] for axis in order] for each in strides]
    )
    if len(axes) > len(_AXES) or (axes and max(axes[-1].strides) > 1):
        return None
    return [Axis(1, (0,) * len(operands))] * (len(_AXES) - len(axes)) + axes

"""The ways in which `fused bench --model` can run a model, by the names that its rows have."""

from collections.abc import Sequence

from fused.errors import UsageError
from fused.runtime.kernels.precision import NARROW_FORMATS, Precision

EXACT, HALF_MODEL = "float32", "bfloat16-model"
Formats = dict[str, Precision]


def lossy_formats(weights: Sequence[str], activations: Sequence[str], generates: bool) -> Formats:
    """Narrow activations go with weights of the same type."""
    formats = {}
    for each in _listed(weights):
        if each not in NARROW_FORMATS and (each != HALF_MODEL or not generates):
            raise UsageError(
                f"weights are bfloat16, int8 or, with --generate, {HALF_MODEL}; not {each!r:.40}"
            )
        formats[each] = Precision(None if each == HALF_MODEL else each)
    for each in _listed(activations):
        if each not in NARROW_FORMATS:
            raise UsageError(f"activations are bfloat16 or int8, not {each!r:.40}")
        formats[f"{each} products"] = Precision(each, each)
    return formats


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def row_parameters(model: str, name: str, precision: Precision) -> dict[str, str]:
    narrowed = {"activations": precision.activations} if precision.activations else {}
    return {"model": model, "format": name, "weights": precision.weights or name, **narrowed}

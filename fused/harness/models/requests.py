"""Checks what `fused bench --model` is asked for, and chooses how to time it."""

from collections.abc import Callable, Sequence

from fused.benchmarks.check import WrongOutputError
from fused.errors import UsageError
from fused.graph.loading import shape_of
from fused.harness.models.generation import HALF_MODEL, GenerationRace
from fused.harness.models.narrow import narrow_rows
from fused.perf.comparison.model import Row, Verdict
from fused.runtime.kernels.weight_formats import NARROW_FORMATS

MAX_TOKENS = 4096
_PROMPT = "1x16"


def model_rows(
    name: str,
    inputs: Sequence[str],
    tokens: int | None,
    weights: Sequence[str],
    peers: bool,
    seconds: float,
    progress: Callable[[str, float], None],
) -> tuple[list[Row], list[str]]:
    """With the notes that go under them."""
    formats = list(dict.fromkeys([weights] if isinstance(weights, str) else weights))
    for each in formats:
        if each not in NARROW_FORMATS and (each != HALF_MODEL or tokens is None):
            raise UsageError(
                f"weights are bfloat16, int8 or, with --generate, {HALF_MODEL}; not {each!r:.40}"
            )
    if tokens is None:
        try:
            return narrow_rows(name, inputs, formats, peers, seconds), []
        except WrongOutputError as error:
            return [Row(name, Verdict.FAILED, note=f"not timed: in float32, {error}")], []
    if not 2 <= tokens <= MAX_TOKENS:
        raise UsageError(f"generate from 2 to {MAX_TOKENS} tokens, not {tokens}")
    shapes = {text: shape_of(text) for text in inputs or [_PROMPT]}
    race, rows = GenerationRace(name, formats, peers), []
    prompts = {text: race.prompt(shape, tokens) for text, shape in shapes.items()}
    for done, (text, prompt) in enumerate(prompts.items()):
        progress(f"{name} {text}", done / len(prompts))
        rows += race.rows(prompt, tokens, seconds)
    return rows, list(race.notes())

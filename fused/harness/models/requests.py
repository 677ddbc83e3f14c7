"""Checks what `fused bench --model` is asked for, and chooses how to time it."""

from collections.abc import Callable, Sequence

from fused.benchmarks.check import WrongOutputError
from fused.errors import UsageError
from fused.graph.loading import shape_of
from fused.harness.models.formats import Formats
from fused.harness.models.generation import GenerationRace
from fused.harness.models.narrow import NarrowRace
from fused.perf.comparison.model import Row, Verdict

MAX_TOKENS = 4096
_PROMPT = "1x16"


def model_rows(
    name: str,
    inputs: Sequence[str],
    tokens: int | None,
    formats: Formats,
    peers: bool,
    seconds: float,
    progress: Callable[[str, float], None],
) -> tuple[list[Row], list[str]]:
    """With the notes that go under them."""
    if tokens is None:
        try:
            return NarrowRace(name, inputs, formats, peers).rows(seconds), []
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

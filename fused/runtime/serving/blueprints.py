"""A capture as plain data, which is how it leaves the child, and how it is saved.

It holds no weight and no example. It serves any model whose reach has the same digest.
"""

import contextvars
import functools
import hashlib
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import summary
from fused.graph.following import stores
from fused.graph.following.examination import Examination, examine
from fused.graph.following.reach import Reach, Reading
from fused.graph.replacing.replacements import Findings, Replacements
from fused.graph.tracing.guards import CaptureWarning, KeyOrder, guard_of
from fused.launch.settings import instruction_set
from fused.runtime.generation.returned_caches import outlined
from fused.runtime.kernels.precision import Precision
from fused.runtime.serving import child
from fused.runtime.serving.examples import Example
from fused.runtime.serving.program import Program, to_bytes
from fused.runtime.serving.state import RuntimeState

# Plain data, so that any release can unpickle it. docs/formats.md has the keys.
SavedCapture = dict[str, Any]
_LARGEST_COUNT = 64  # A larger number may be a token, or somebody's id.


@dataclass(frozen=True)
class Blueprint:
    reading: Reading
    digest: str
    graph: bytes | None = None
    refusal: str | None = None  # why there is none
    key_order: KeyOrder | None = None
    is_private: bool = True  # whether it must not be saved, as when a request may be in it


@dataclass
class Draft:
    """What an attempt to capture has found. It has no blueprint if a real call must come first."""

    blueprint: Blueprint | None = None
    failure: str | None = None  # of tracing
    fixed_sizes: str | None = None
    surprises: tuple[str, ...] = ()  # to warn of
    findings: Findings = field(default_factory=Findings)  # of `replace`
    awaits_a_library: bool = False
    parts: list[bytes] = field(default_factory=list)  # what was found of its sub-modules
    is_safe_to_run: bool = False  # whether the model is known to affect nothing but its process


def refusing(model: Callable[..., Any], cause: str) -> Blueprint:
    """For as long as the model has the same modules and weights."""
    reading = Reading()
    return Blueprint(reading, Reach.of(model, reading).digest, refusal=cause)


def draft(
    model: Callable[..., Any],
    example: Example,
    precision: Precision,
    replacements: Replacements,
    *,
    is_on_the_caller_s_thread: bool,
) -> Draft:
    """Call it within the example. It patches torch, and runs the model's code several times."""
    with child.ended_if_idle():
        found = examine(
            model,
            example.args,
            example.kwargs,
            needs_graph=False,
            for_inference=not example.has_gradients,
            repack=outlined,
        )
    result = Draft(None, str(found.failure) if found.failure else None)
    result.awaits_a_library, result.is_safe_to_run = found.awaits_a_library, found.ran_to_its_end
    if found.is_passing and (is_on_the_caller_s_thread or not found.has_failed):
        return result
    reach, refusal = _account_for_the_caller(model, found, example, is_on_the_caller_s_thread)
    # A reference may have been edited by the time that a saved capture is opened.
    is_private = found.has_failed or _has_request(example, reach) or bool(replacements)
    blueprint = Blueprint(reach.reading, reach.digest, None, refusal, found.key_order, is_private)
    if refusal is None and found.graph is not None:
        result.fixed_sizes = guard_of(found.graph).fixed_sizes
        with warnings.catch_warnings(record=True, action="always") as caught:
            program = Program.of(found.graph, precision, replacements)
        result.findings = replacements.findings
        result.surprises = tuple(str(w.message) for w in caught if w.category is CaptureWarning)
        blueprint = _with_graph(blueprint, program, [*reach.objects, *replacements.kernels])
        if blueprint.graph and program.has_effects and child.is_this_process:
            # Only a live call can record such a graph, and it must find the kernels built.
            with warnings.catch_warnings(action="ignore"):  # That call will give them.
                RuntimeState(model, program, use_arena=True).call(example.args, example.kwargs)
    result.blueprint = blueprint
    return result


def _account_for_the_caller(
    model: Callable[..., Any], found: Examination, example: Example, is_on_its_thread: bool
) -> tuple[Reach, str | None]:
    reach, refusal, reading = found.reach, found.refusal, found.reach.reading
    locals_ = [store for store in reach.stores.values() if store.kind is stores.THREAD_LOCAL]
    if locals_ and not is_on_its_thread:
        refusal = f"the model reads {locals_[0].path}, which each thread has for itself"
        reading.ignored.update(f"all of {store.path}" for store in locals_)
    elif example.has_gradients:
        reading.minds_gradients = True
        outputs = found.expected.outputs if found.expected else ()
        if any(isinstance(x, Tensor) and x.requires_grad for x in outputs):
            refusal = "its result records gradients; for inference, use torch.no_grad()"
    else:
        return reach, refusal
    return Reach.of(model, reading), refusal


def _with_graph(blueprint: Blueprint, program: Program, objects: list[Any]) -> Blueprint:
    try:
        return replace(blueprint, graph=to_bytes(program, objects))
    except Exception as error:  # Pickling runs the code of whatever types the model returns.
        return replace(blueprint, refusal=f"its graph cannot be pickled ({summary(error)})")


def _has_request(example: Example, reach: Reach) -> bool:
    """A graph holds the values of its plain arguments, and of what the model read.

    Flags, small counts, and words that stand in the model's own code tell nothing of a request.
    """
    context = contextvars.copy_context()
    for store in reach.stores.values():
        is_set = store.kind is stores.CONTEXT and context.get(store.target) is not None
        if is_set or store.kind is stores.THREAD_LOCAL:
            return True
    arguments = (*example.args, *example.kwargs.values())
    return not all(
        isinstance(leaf, Tensor | bool | torch.dtype | torch.device | None)
        or (type(leaf) is str and leaf in reach.reading.names)
        for given in arguments
        if type(given) is not int or abs(given) > _LARGEST_COUNT
        for leaf in pytree.tree_leaves(given)
    )


@functools.cache
def _source_digest() -> str:
    """A lowered graph means something only to the code that made it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _environment() -> dict[str, str]:
    return {
        "version of fused": _source_digest(),
        "version of torch": str(torch.__version__),
        "version of Python": str(sys.implementation.cache_tag),
        "instruction set": f"{sys.platform} {instruction_set()}",
        "processor": " ".join(sorted(torch_compat.cpu_features())),
    }


def saved(blueprints: Iterable[Blueprint], key: object = None) -> list[SavedCapture]:
    """`key` comes back with each. Compressing adds a checksum."""
    return [
        {"environment": _environment(), "blueprint": zlib.compress(pickle.dumps((key, each)), 1)}
        for each in blueprints
        if not each.is_private
    ]


def opened(captures: Iterable[Any]) -> list[tuple[Any, Blueprint]]:
    """Those that mean something here. One that is lost costs only the time to capture again."""
    found = []
    for each in captures:
        # Version 1 has other entries, with a request in each.
        if isinstance(each, dict) and "blueprint" in each and each["environment"] == _environment():
            try:
                found.append(pickle.loads(zlib.decompress(each["blueprint"])))
            except (zlib.error, ImportError, AttributeError):
                continue
    return found

"""The two ways in: `fuse`, and the torch.compile backend."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

import fused.ops  # noqa: F401  (Registers torch.ops.fused.)
from fused.graph import rules
from fused.graph.chains.fusing import build_together, fuse_chains
from fused.graph.following.fused_module import capture_and_follow
from fused.graph.matching.driver import Outcome, Stage, graphs, run_rules
from fused.graph.matching.tidy import tidy
from fused.graph.nodes.effects import Effects
from fused.graph.replacing.replacements import Replace, Replacements
from fused.graph.replacing.rule import run_rules_with
from fused.graph.tracing.capture import Arguments, Keywords, Model
from fused.graph.trimming.heads import share_heads
from fused.graph.trimming.views import drop_idle_views


def rewrite(
    module: GraphModule,
    stages: Sequence[Stage] = rules.ALL,
    replacements: Replacements | None = None,
    trains: bool = True,
) -> Outcome:
    """Fuse a captured module in place. If it `trains`, users' kernels' gradients are checked."""
    if replacements:
        outcome = run_rules_with(module, stages, replacements, trains and torch.is_grad_enabled())
    else:
        outcome = run_rules(module, stages)
    if stages is rules.ALL:  # Whoever leaves a rule out has more to do before chains may form.
        fuse_chains(module, outcome)
    for child in graphs(module):
        child.recompile()
    return outcome


def _rewrite_and_trim(module: GraphModule, replacements: Replacements) -> Outcome:
    """For a graph that torch is to run op by op. The rules come first, and see it as written."""
    outcome = rewrite(module, replacements=replacements)
    effects = Effects(module.graph)
    drop_idle_views(module.graph, effects)
    share_heads(module.graph, effects)
    module.recompile()
    return outcome


def fuse(
    model: Model, args: Arguments = (), kwargs: Keywords = None, *, replace: Replace = None
) -> GraphModule:
    """Return a module that computes what `model` does, with fused ops where they apply.

    The model is not changed. The result shares its parameters, follows changes to it, and can be
    trained. `fused.explain` tells what was fused, and `fused.graph` has the limits.

    Args:
        model: A module, a function or an `ExportedProgram`.
        args, kwargs: Example inputs. Other batch sizes and lengths work too.
        replace: `{reference: kernel}`, to call your kernel wherever the model computes the function
            `reference`. See `fused.graph.replacing`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fused.fuse(model, (x,))(x).sum().backward()
    """
    replacements = Replacements(replace)
    rewrite_all = partial(_rewrite_and_trim, replacements=replacements)
    module, finish = capture_and_follow(model, args, kwargs, rewrite_all)
    outcome = rewrite_all(module)
    replacements.warn_of_the_unmatched()
    build_together(module, torch.is_grad_enabled())
    finish(outcome)
    return module


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fused")` calls with each graph.

    The rules run before autograd, which then uses the fused ops' own gradients. After it, every
    inner value of a pattern would have a second user in the backward graph.
    """
    if not _uses_function_transforms(module):
        for child in list(graphs(module)):
            tidy(child.graph)
        rewrite(module)
    return module.forward


def _uses_function_transforms(module: GraphModule) -> bool:
    """Inside vmap, grad or jvp, tensors are not what their recorded shapes say."""
    homes = (getattr(node.target, "__module__", None) or "" for node in module.graph.nodes)
    return any("functorch" in home or "forward_ad" in home for home in homes)

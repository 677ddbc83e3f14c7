"""A plan for each kind of input, in a cache of bounded size."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused.runtime.constants import Constants, storage_bytes
from fused.runtime.executor import compile_schedule, constant_storages, owned
from fused.runtime.lowering.pipeline import Lowered
from fused.runtime.memory.planner import MemoryPlan, plan_memory
from fused.runtime.memory.verifier import verify
from fused.runtime.recorder import Recorder
from fused.runtime.schedule import Buffer, Home, TorchCall, used_by

MAX_PLANS = 128
# For what plans fold from shapes, such as causal masks.
MAX_FOLDED_BYTES = 64 << 20


@dataclass(slots=True)
class CallPlan:
    run: Callable[..., list[Any]]
    memory: MemoryPlan
    arena_size: int
    folded_bytes: int
    torch_ops: tuple[str, ...]  # the steps that leave the native loop
    used_at: int = 0


def record(
    lowered: Lowered, constants: Constants, inputs: Sequence[Any], device: torch.device, arena: bool
) -> tuple[CallPlan, list[Any]]:
    """Run a call, and plan the next ones like it. Without `arena`, each result is allocated."""
    with torch.no_grad():
        schedule, outputs = Recorder(lowered, constants.values, device).run(inputs)
    operands = [step.operands for step in schedule.steps]
    for buffer in () if arena else used_by(operands):
        if isinstance(buffer, Buffer) and buffer.home is Home.ARENA:
            buffer.home = Home.HEAP
    memory, offsets = plan_memory(schedule.steps)
    verify(schedule.steps, offsets, memory.size)
    plan = CallPlan(
        compile_schedule(schedule, offsets, join_launches=arena),
        memory,
        memory.size,
        storage_bytes([operands, list(schedule.outputs)], list(constants.values.values())),
        tuple(step.name for step in schedule.steps if isinstance(step, TorchCall)),
    )
    shared = constant_storages(schedule)
    return plan, [owned(output, shared) for output in outputs]


def make_room(plans: dict[Hashable, CallPlan], new: CallPlan) -> None:
    """Evict the plans that were used longest ago."""
    folded = new.folded_bytes + sum(plan.folded_bytes for plan in plans.values())
    while plans and (len(plans) >= MAX_PLANS or folded > MAX_FOLDED_BYTES):
        folded -= plans.pop(min(plans, key=lambda key: plans[key].used_at)).folded_bytes

"""The generated code of one call, to read."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fused.formula.programs import Launch, Program
from fused.launch.kernel import Kernel


@dataclass(frozen=True)
class Source:
    """Printing it, or showing it in a notebook, gives the C++ of both directions."""

    forward: str
    backward: str  # for the gradient of every floating-point input
    cuda_forward: str
    cuda_backward: str

    def __str__(self) -> str:
        return f"{self.forward}\n{self.backward}".rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        titles = ("Forward, C++", "Backward, C++", "Forward, CUDA", "Backward, CUDA")
        return "".join(
            f"<details{' open' * (k == 0)}><summary>{title}</summary>"
            f"<pre>{html.escape(text)}</pre></details>"
            for k, (title, text) in enumerate(zip(titles, vars(self).values(), strict=True))
            if text
        )


def _kernels_of(program: Program, inputs: Sequence[Tensor]) -> list[tuple[Launch, Kernel]]:
    values = [x.new_empty_strided(x.shape, x.stride(), device="meta") for x in inputs]
    found = []
    for launch in program.launches:
        args = launch.arguments(values)
        found += [(launch, each) for each in launch.op.kernels(args, [True] * len(launch.sources))]
        values += [output.allocate(values[0].device) for output in launch.op.outputs(*args)]
    return found


def source_of(program: Program, inputs: Sequence[Tensor]) -> Source:
    kernels = _kernels_of(program, inputs)

    def text(direction: str, backend: str) -> str:
        return "\n".join(
            _heading(launch, direction) + getattr(kernel, f"{backend}_source")
            for launch, kernel in kernels
            if kernel.direction == direction
        )

    return Source(*(text(d, b) for b in ("cpu", "cuda") for d in ("forward", "backward")))


def _heading(launch: Launch, direction: str) -> str:
    numbers = ", ".join(map(repr, launch.numbers))
    return f"// {direction.capitalize()}." + (f" Its numbers are {numbers}.\n" if numbers else "\n")

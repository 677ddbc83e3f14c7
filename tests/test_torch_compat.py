import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fused import torch_compat
from fused.ops.registry import OPS
from tests.marks import exhaustive_unless

ROOT = Path(__file__).parents[1]
# What every FX pass uses, the documented base of dispatch modes, and
# the path of the library that has torch's stable C interface.
IDIOMS = re.compile(
    r"torch\._ops\.|torch\.ops\.aten\.|torch\._subclasses|torch\.utils\._(pytree|python_dispatch)"
    r"|torch\._C(\.DispatchKey|\.__file__|$)"
)


@pytest.fixture(scope="module")
def without():
    command = [sys.executable, "-m", "tests.without_private_name"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:

        def ask(name):
            print(name, file=process.stdin, flush=True)
            return process.stdout.readline().strip().replace("\\n", "\n")

        yield ask


# Each name takes two seconds. These stand for the ops, the tracing and the runtime.
ROUTINE = {"are_transforms_active", "bind_backward", "sizes_may_be_one", "dict_version"}


@pytest.mark.parametrize("name", exhaustive_unless(ROUTINE.__contains__, torch_compat.NAMES))
def test_the_answers_stay_right_without_a_private_name(without, name):
    outcome = without(name)
    assert outcome == "right", outcome


def test_no_other_module_names_a_private_part_of_torch():
    sources = [path for path in (ROOT / "fused").rglob("*.py") if "benchmarks" not in path.parts]
    found = {
        (path.name, name)
        for path in sources
        for name in re.findall(
            r"\b(?:torch|forward_ad)(?:\.\w+)*\._[a-zA-Z][\w.]*", path.read_text()
        )
        if not IDIOMS.match(name)
    }
    # Workers load timing/memory.py without `fused`, so it has a fallback and a test of its own.
    # The profilers' functions.py only compares the names of modules.
    assert {file for file, _ in found} == {"torch_compat.py", "memory.py", "functions.py"}, found


@pytest.mark.skipif(torch.__version__ < "2.13", reason="they are recorded from torch 2.13")
def test_the_recorded_autocast_rules_are_torch_s():
    recorded = torch_compat.NAMES["has_autocast_rule"].fallback
    for like in {like for op in OPS.values() for like in getattr(op, "autocasts_like", ())}:
        for key in ("AutocastCPU", "AutocastCUDA"):
            rule = (f"aten::{like}", key)
            assert recorded(*rule) == torch_compat.has_autocast_rule(*rule)

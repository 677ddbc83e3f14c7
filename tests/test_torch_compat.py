import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fused
from fused import torch_compat

ROOT = Path(__file__).parents[1]
# What every FX pass uses, the documented base of dispatch modes, and
# the path of the library that has torch's stable C interface.
IDIOMS = re.compile(
    r"torch\._ops\.|torch\.ops\.aten\.|torch\._subclasses|torch\.utils\._(pytree|python_dispatch)"
    r"|torch\._C(\.DispatchKey|\.__file__|$)"
)


def test_this_torch_has_every_name():
    assert torch_compat.check_names() is None


def test_a_name_that_is_gone_stops_the_ops_with_one_line():
    script = (
        "import sys, torch; del torch._C._len_torch_dispatch_stack\n"
        "from fused.cli.app import main; sys.argv = ['fused', 'bench']; main()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "has no torch._C._len_torch_dispatch_stack" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_name_of_the_tracer_that_is_gone_leaves_the_ops_alone(monkeypatch):
    monkeypatch.delattr("torch._C._select_conv_backend")
    x = torch.randn(2, 8)
    torch.testing.assert_close(fused.ops.softmax(x), x.softmax(-1))
    with pytest.warns(fused.graph.CaptureWarning, match=r"has no torch\._C\._select_conv_backend"):
        fused.optimize(torch.nn.Linear(8, 4).eval(), x)


def test_no_other_module_names_a_private_part_of_torch():
    exempt = {"benchmarks", "torch_compat"}
    sources = [path for path in (ROOT / "fused").rglob("*.py") if exempt.isdisjoint(path.parts)]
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
    assert {file for file, _ in found} == {"memory.py", "functions.py"}, found

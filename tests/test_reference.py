"""Every public name is documented, with its arguments and an example that runs."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fused

ROOT = Path(__file__).parents[1]
# A name that has been released stays.
NAMES = {
    "fused": """
        ops graph runtime perf measure fuse explain export_onnx optimize optimize_ deoptimize_
        kernel FormulaError bench race define_race record_calls compare memory_use profile
        FusedError UsageError IncompleteError
    """,
    "fused.graph": """
        fuse explain export_onnx Report OnnxExport CaptureError CaptureWarning FallbackWarning
    """,
    "fused.runtime": """
        optimize optimize_ deoptimize_ save load warm_up release_weights usage Usage Optimized
        MemoryPlan Block HeldMemory FallbackWarning
    """,
    "fused.measure": """
        Project measure_revision
    """,
    "fused.perf": """
        load compare Comparison explore embed_plotly figures UnreadableFileWarning analyse
        change_points
    """,
    "fused.perf.figures": """
        history heatmap speedups scaling memory distributions roofline Ceilings lifetimes stages
        speed_against_loss speed_against_bandwidth engines_against_loss
    """,
    "fused.ops": """
        ArgumentError HashedLinear KernelFallbackWarning KernelUnavailableError SparseLinear
        add_layer_norm add_rms_norm cross_entropy elementwise gelu hashed_linear instruction_set
        layer_norm limit_recycling linear_add_layer_norm parallel_threshold recycled_bytes
        require_kernels rms_norm silu_mul softmax sparse_linear sum sum_squares
    """,
}
PUBLIC = {  # under the first of its names
    each: f"{module}.{name}"
    for module, names in reversed(NAMES.items())
    for name in names.split()
    if not inspect.ismodule(each := getattr(importlib.import_module(module), name))
}
every_name = pytest.mark.parametrize("public", PUBLIC, ids=PUBLIC.get)


@pytest.mark.parametrize("module", NAMES)
def test_the_public_names_are_those_listed(module):
    assert set(importlib.import_module(module).__all__) == set(NAMES[module].split())


@every_name
def test_a_docstring_has_every_argument_and_an_example(public):
    text = inspect.getdoc(public)
    assert "\nExample:\n    >>> " in text
    if not (inspect.isclass(public) and issubclass(public, Exception)):
        section = "".join(re.findall(r"^(?:Args|Attributes):\n((?: .*\n)+)", text, re.MULTILINE))
        described = re.findall(r"\w+", " ".join(re.findall(r"^    (\w[^:]*):", section, re.M)))
        parameters = [name for name in inspect.signature(public).parameters if name[0] != "_"]
        assert sorted(described) == sorted(parameters)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("reader_s_project")
@every_name
def test_an_example_runs(public):
    names = {"torch": torch, "fused": fused}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, "", None, None)
    with warnings.catch_warnings():
        assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.exhaustive
def test_the_site_builds_with_every_name_in_its_search(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "docs", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    index = (tmp_path / "searchindex.js").read_text()
    assert [name for name in PUBLIC.values() if f'"{name}"' not in index] == []
    pages = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    assert not re.findall(r'<(?:script|link)[^>]*(?:src|href)="http', pages)

"""Finding nvcc, falling back without it, and the bindings, as far as they run without a GPU."""

import ctypes
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fused import ops
from fused.launch import cuda, nvcc, shortcut
from fused.launch.kernel import Kernel
from fused.launch.settings import using_backend
from tests.cuda.host import backend as host_backend


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Hides every real nvcc, and gives a function that makes a toolkit which answers questions."""
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "on-path" / "bin"))
    monkeypatch.setattr(nvcc, "_USUAL_HOME", tmp_path / "usual")
    wheels = SimpleNamespace(submodule_search_locations=[str(tmp_path / "nvidia")])
    monkeypatch.setattr(nvcc, "find_spec", lambda name: wheels)

    def make(folder, release):
        path = tmp_path / folder / "bin" / "nvcc"
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'tools, release {release}, V{release}.1 sm_90 sm_80'\n")
        path.chmod(0o755)
        return path

    return make


@pytest.mark.parametrize("folder", ["on-path", "usual", "nvidia/cu13", "with space"])
def test_cuda_compiler_is_found(toolkit, folder, monkeypatch):
    path = toolkit(folder, "13.0")
    if folder == "with space":
        monkeypatch.setenv("CUDA_HOME", str(path.parents[1]))
    assert nvcc.find_nvcc(13) == nvcc.Nvcc(path, (13, 0), (80, 90))


def test_a_compiler_of_another_cuda_release_is_passed_over(toolkit):
    toolkit("on-path", "13.0")
    matching = toolkit("usual", "12.8")
    assert nvcc.find_nvcc(12).path == matching


@pytest.mark.parametrize(
    ("release", "major", "message"),
    [
        (None, 13, r"need nvcc 13\.x to match torch's CUDA 13, but none was found; run `pip"),
        ("12.8", 13, r"found only nvcc 12\.8 at .*; run `pip"),
        ("12.1", 12, r"need nvcc 12\.4 or a later 12\.x .* found only nvcc 12\.1 .*CUDA_HOME"),
        ("", 13, "which does not run"),
        ("11.8", 11, "install a build of torch for CUDA 12"),
    ],
)
def test_an_unsuitable_cuda_compiler_is_named_with_the_fix(toolkit, release, major, message):
    if release is not None:
        toolkit("on-path", release)
    with pytest.raises(ops.KernelUnavailableError, match=message):
        nvcc.find_nvcc(major)


def test_cudacxx_is_not_second_guessed(toolkit, monkeypatch):
    toolkit("on-path", "13.0")
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    with pytest.raises(ops.KernelUnavailableError, match=r"no-such-nvcc.*unset CUDACXX"):
        nvcc.find_nvcc(13)


def test_a_gpu_too_new_for_the_cuda_compiler_is_named(toolkit):
    toolkit("on-path", "13.0")
    with pytest.raises(ops.KernelUnavailableError, match="cannot build for sm_120"):
        nvcc.find_nvcc().flags(Kernel("sum", "forward", torch.float32), nvcc.Gpus((90, 120), 1))


def test_without_a_cuda_compiler_there_is_one_warning_and_the_reference(toolkit, monkeypatch):
    monkeypatch.setattr(cuda, "visible_gpus", lambda: nvcc.Gpus((90,), 132))
    x = torch.randn(3, 8)
    with using_backend(cuda.CudaBackend()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(ops.softmax(x), x.softmax(-1))
        assert torch.equal(ops.sum(x), x.sum())
        with ops.require_kernels(), pytest.raises(ops.KernelUnavailableError, match="need nvcc"):
            ops.gelu(x)
    assert [warning.category for warning in caught] == [ops.KernelFallbackWarning]
    assert "none was found" in str(caught[0].message)


@pytest.fixture
def unchecked_host(host):
    """Lets kernels touch any memory, since the real bindings do not tell the harness of theirs."""
    host_backend.allow([(0, 2**63, True)])
    host_backend.take_launches()
    return host


def test_cuda_launches_use_the_tensors_device_and_its_current_stream(unchecked_host, monkeypatch):
    guarded = []

    @contextmanager
    def guard(device):
        guarded.append(device)
        yield
        guarded.append(host_backend.take_launches())

    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    backend, x = cuda.CudaBackend(), torch.randn(3, 8)
    backend.build, backend.replayable = unchecked_host.backend.build, False
    with using_backend(backend):
        torch.testing.assert_close(ops.softmax(x), x.softmax(-1))
    device, launches = guarded
    assert (device, [launch.stream for launch in launches]) == (x.device, [77])


def test_the_shortcut_replays_cuda_launches_on_the_stream_of_the_moment(host, monkeypatch):
    if shortcut.extension() is None:
        pytest.skip("the shortcut cannot be built here")
    now = SimpleNamespace(stream=0)

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
    def current_stream(device_index, stream):
        stream[0] = now.stream
        return not now.stream

    address = ctypes.cast(current_stream, ctypes.c_void_p).value
    monkeypatch.setitem(shortcut.STREAM_GETTERS, "cpu", lambda: address)
    backend = host_backend.HostBackend()
    backend.replayable = True
    with using_backend(backend):
        ops.sum(torch.randn(2000, 8), 0)  # two launches, and a workspace between them
        for stream in (11, 22):
            now.stream = stream
            host_backend.allow([(0, 2**63, True)])
            x = torch.randn(2000, 8)
            torch.testing.assert_close(ops.sum(x, 0), x.sum(0), atol=1e-4, rtol=0)
            assert [launch.stream for launch in host_backend.take_launches()] == [stream] * 2
        # If torch cannot name the stream, Python's launcher takes over.
        now.stream = 0
        backend.launches.clear()
        ops.sum(x, 0)
        assert len(backend.launches) == 2

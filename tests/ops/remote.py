"""A backend whose kernels run in another process: see remote_runner.cpp."""

import atexit
import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from fused.launch import cpu
from fused.launch.backend import Backend
from fused.launch.build import build


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


class RemoteBackend(Backend):
    def __init__(self, name, compiler, flags, emulator=()):
        super().__init__()
        self.name, self._compiler, self._emulator = name, compiler, emulator
        self._flags = [*cpu.FLAGS, *flags]
        self._paths = {}
        self._process = None
        atexit.register(self._stop)

    def build(self, kernel):
        flags = [*self._flags, *cpu.flags_of(kernel)]
        name, source = f"{kernel}, for {self.name}", kernel.source(".cpp")
        return build(name, source, self._compiler, flags, prelude=kernel.prelude)

    def prepare(self, kernel):
        if kernel not in self._paths:
            self._paths[kernel] = bytes(self.build(kernel))

    def context(self, device):
        return cpu.SETTINGS

    def launch(self, plan, tensors):
        path, threshold = self._paths[plan.kernel], self.context(None).parallel_threshold
        request = [words(len(path)), path]
        request.append(words(torch.get_num_threads(), threshold, plan.bypass_cache))
        request.append(words(len(plan.words), *plan.words, len(plan.pointers)))
        outputs = []
        for pointer, tensor in zip(plan.pointers, tensors, strict=True):
            address, size = tensor.data_ptr(), pointer.operand.span
            is_output = pointer.operand.slot >= plan.inputs
            request.append(words(pointer.field, address % 64, size, is_output))
            request.append(ctypes.string_at(address, size))
            outputs += [(address, size)] * is_output

        process = self._running()
        process.stdin.write(b"".join(request))
        process.stdin.flush()
        complaint = process.stdout.readline()
        assert complaint, f"{plan.kernel} died:\n{process.communicate()[1].decode()}"
        for address, size in outputs:
            ctypes.memmove(address, process.stdout.read(size), size)
        return complaint.decode().strip() or None

    def _running(self):
        if self._process is None or self._process.poll() is not None:
            source = Path(__file__).with_name("remote_runner.cpp")
            runner = build(
                f"runner for {self.name}", source, self._compiler, [*self._flags, "-ldl"]
            )
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self._process = subprocess.Popen([*self._emulator, runner], **pipes)
        return self._process

    def _stop(self):
        if self._process is not None and self._process.poll() is None:
            self._process.communicate()

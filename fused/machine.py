"""The machine that a measurement was taken on. It holds no host name, which CI runners change."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    arch: str
    os: str
    python: str
    isa: str | None = None
    threads: int | None = None
    device: str | None = None  # an accelerator's name
    versions: dict[str, str] = field(default_factory=dict)  # e.g. {"torch": "2.13.0"}

    def __str__(self) -> str:
        threads = self.threads and f"{self.threads} thread{'s' * (self.threads != 1)}"
        versions = self.versions or {"Python": self.python}
        parts = [self.device, self.cpu, self.isa, threads, *map(" ".join, versions.items())]
        return ", ".join(part for part in parts if part)


def describe_machine(
    *,
    isa: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    versions: dict[str, str] | None = None,
) -> Machine:
    """This machine, plus what only the caller knows."""
    return Machine(
        cpu=_tidy(_cpu_name()),
        cores=os.cpu_count() or 1,
        arch=platform.machine(),
        os=platform.system(),
        python=platform.python_version(),
        isa=isa,
        threads=threads,
        device=device,
        versions=dict(versions or {}),
    )


def describe_gpus(name: str | None = None) -> str | None:
    """The NVIDIA GPUs' names, or the `name` of the one in use, and their driver."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return name
    found = re.findall(r"^(.+), ([\d.]+)$", listing, re.MULTILINE)
    if not found:
        return name
    names = name or " and ".join(dict.fromkeys(gpu for gpu, _ in found))
    return f"{names} (driver {found[0][1]})"


def _cpu_name() -> str:
    try:
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True)
        text = Path("/proc/cpuinfo").read_text()
        pattern = re.compile(r"^model name\s*:(.+)$", re.IGNORECASE | re.MULTILINE)
        # On Arm the kernel gives only part numbers, which lscpu can name.
        match = pattern.search(text) or pattern.search(
            subprocess.check_output(["lscpu"], text=True, env={**os.environ, "LC_ALL": "C"})
        )
        if match:
            return match[1]
    except (OSError, subprocess.CalledProcessError):
        pass
    return platform.processor() or platform.machine()


def _tidy(name: str) -> str:
    return " ".join(re.sub(r"\((R|TM)\)| CPU\b| Processor\b", "", name).split())

"""Lets asv's environments borrow torch from the one that asv runs in, so a commit installs at once.

asv.conf.json uses this file twice: as a plugin in asv's own process, which knows where the
packages are, and as the install command inside each environment.
"""

import os
import sys
import sysconfig
from pathlib import Path

_PACKAGES_VARIABLE = "FUSED_ASV_PACKAGES"


def setup() -> None:
    """Called by asv when it loads the plugin."""
    packages = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    os.environ[_PACKAGES_VARIABLE] = os.pathsep.join(packages)
    # Whatever the shell says. An entry in the matrix overrides it, and starts a series of its own.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("MKL_NUM_THREADS", None)  # torch would prefer it.
    _register_machine()


def _register_machine() -> None:
    """Answer asv's first-run questions with facts that a new host name or kernel leaves alone."""
    from asv.machine import MachineCollection

    from fused.measure.machines.series import describe_hardware

    if Path(MachineCollection.get_machine_file_path()).exists():
        return
    hardware = describe_hardware()
    MachineCollection.save(hardware["machine"], hardware)


def link(checkout: str) -> None:
    """Make this environment import `fused` from `checkout`, and the rest from asv's own."""
    # The checkout goes first, so an installed `fused` can never stand in for the commit's.
    lines = [f"import sys; sys.path.insert(0, {checkout!a})"]
    # Unset under `fused compare`, whose environments see the outer packages already.
    lines += os.environ.get(_PACKAGES_VARIABLE, "").split(os.pathsep)
    Path(sysconfig.get_path("purelib"), "fused-under-test.pth").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    link(sys.argv[1])

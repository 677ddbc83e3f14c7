"""On the path for the untimed runs of a command: each Python in it reports a profile as it ends."""

import atexit
import importlib
import json
import os
import sys
from pathlib import Path


def _start(order: dict[str, str]) -> None:
    sys.path.append(order["support"])
    module = importlib.import_module(order["watcher"])
    sys.path.pop()
    owner, finish = os.getpid(), module.watch_process(order["view"])

    @atexit.register
    def report() -> None:
        if os.getpid() == owner:
            seen = finish()
            Path(order["folder"], str(owner)).write_text(json.dumps(seen))


_start(json.loads(os.environ["FUSED_PROFILE"]))

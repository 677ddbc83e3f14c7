"""On the path for one untimed run of a command: a Python that imports torch reports its tensors."""

import atexit
import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


class _TorchWatcher:
    """An import hook that finds nothing itself, and starts recording once torch has loaded."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(place, self)  # That may only have been a look, and no import.
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_record(module: Any) -> None:
                load(module)
                _record()

            spec.loader.exec_module = load_and_record
        return spec


def _record() -> None:
    spec: Any = importlib.util.spec_from_file_location(
        "_fused_memory", Path(__file__).parents[4] / "timing" / "memory.py"
    )
    memory = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(memory)
    stack, owner = contextlib.ExitStack(), os.getpid()
    changes = stack.enter_context(memory.recording_allocations())

    @atexit.register
    def report() -> None:
        if os.getpid() == owner:
            stack.close()
            use = memory.MemoryUse.of(changes)
            with Path(os.environ["FUSED_TENSOR_REPORT"]).open("a") as file:
                print([use.peak_bytes, use.allocations], file=file)


sys.meta_path.insert(0, _TorchWatcher())

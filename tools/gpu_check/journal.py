"""What a stage's processes have begun and finished, a line each, so that a crash loses nothing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Journal:
    path: Path

    def plan(self, names: list[str]) -> list[str]:
        """Notes the stage's items, and returns those that no process has begun."""
        begun = self.outcomes()
        self._append({"planned": len(names)})
        return [name for name in names if name not in begun]

    def begin(self, name: str) -> None:
        self._append({"name": name, "outcome": None})

    def finish(self, name: str, outcome: dict[str, str]) -> None:
        self._append({"name": name, "outcome": outcome})

    def outcomes(self) -> dict[str, dict[str, str] | None]:
        """None for an item that was begun and not finished."""
        return {entry["name"]: entry["outcome"] for entry in self._entries() if "name" in entry}

    def planned(self) -> int:
        return max((entry.get("planned", 0) for entry in self._entries()), default=0)

    def _entries(self) -> list[dict[str, Any]]:
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # The last may be unfinished.

    def _append(self, entry: dict[str, object]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")


def is_cuda_broken() -> bool:
    """After a fault in a kernel, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

"""An optimised model in a file: torch.save's archive, with a label that is read first."""

import json
import os
import zipfile
import zlib
from pathlib import Path

import torch
from torch import nn

from fused.errors import UsageError, summary
from fused.files import replacing
from fused.runtime.in_place import fast_forwards
from fused.runtime.optimized import Optimized
from fused.runtime.tallies import warm_up

_FORMAT, _VERSION = "fused-model", 2
_LABEL = "archive/fused.json"  # torch wants every member in its own folder.
_MAX_LABEL_BYTES = 4096


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write an optimised model with its weights and captures. Call it once first, to have some.

    `copy.deepcopy`, `pickle` and `torch.save` carry the captures too. A copy uses one only if its
    code and all that it read are as they were. Otherwise it is captured again, as it is under
    another version of fused, torch or Python, or on another instruction set.

    The file is a pickle, so load only files that you trust. It holds no request. A capture is left
    out if its graph could hold part of one: a float, a text or an int over 64 among the arguments,
    or a context variable.

    Args:
        model: What `optimize` returned, or a model after `optimize_`.
        path: The file to write.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> fused.runtime.save(fast, "model.pt")
    """
    if not isinstance(model, Optimized) and not (
        isinstance(model, nn.Module) and any(fast_forwards(model))
    ):
        raise UsageError("save takes a module that fused.optimize or fused.optimize_ has returned")
    warm_up(model)
    try:
        with replacing(Path(path)) as partial:
            with partial.open("wb") as file:
                torch.save(model, file)
            with zipfile.ZipFile(partial, "a") as archive:
                archive.writestr(_LABEL, json.dumps({"format": _FORMAT, "version": _VERSION}))
    except Exception as error:  # Pickling runs the model's own code.
        raise UsageError(f"cannot save the model to {path}: {summary(error)}") from error


def load(path: str | os.PathLike[str]) -> nn.Module:
    """Open what `save` wrote, with the weights mapped from the file.

    It is a pickle, which can run any code, so load only files that you trust.

    Args:
        path: The file.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> fused.runtime.save(fast, "model.pt")
        >>> y = fused.runtime.load("model.pt")(x)
    """
    _check(Path(path))
    try:
        with torch.inference_mode(False):
            model: nn.Module = torch.load(path, weights_only=False, mmap=True)
    except Exception as error:
        raise UsageError(
            f"cannot load {path}: {summary(error)}\n"
            "The model's classes must be importable under the names that they were saved with."
        ) from error
    return model


def _has_checksums(archive: zipfile.ZipFile) -> bool:
    """torch can be told to leave them out, and then writes zeros."""
    return any(member.CRC for member in archive.infolist() if member.filename != _LABEL)


def _check(path: Path) -> None:
    foreign = f"{path} was not written by fused.runtime.save"
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if _LABEL not in archive.namelist():
                raise UsageError(foreign)
            with archive.open(_LABEL) as file:
                label = json.loads(file.read(_MAX_LABEL_BYTES))
            if label["format"] != _FORMAT:
                raise UsageError(foreign)
            if label["version"] > _VERSION:
                raise UsageError(f"{path} is from a newer fused-bench; upgrade to open it")
            # torch checks nothing that it maps, and a damaged weight would give wrong answers.
            if _has_checksums(archive) and (damaged := archive.testzip()):
                raise UsageError(f"{path} is damaged, in {damaged}; save the model again")
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
    ):
        raise UsageError(f"{foreign}, or is damaged or cut short") from None

"""Takes a call that is like an earlier one straight to what answered that, with no Python between.

A model of a few ops takes less time than `nn.Module.__call__` and the checks in Python would.
csrc/shortcut/entrance.h reads the table that is kept here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.fx import GraphModule

from fused import torch_compat
from fused.graph.following import signs
from fused.graph.following.signs import Signs
from fused.graph.following.trial_run import activity
from fused.launch import shortcut

_MOST_ENTRIES = 1024
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
Recover = Callable[[Exception, tuple[Any, ...], dict[str, Any] | None], Any]


class Entry(NamedTuple):
    """In the order of entrance.h."""

    key: bytes
    signs: list[Signs]
    answer: Callable[..., Any]
    recover: Recover | None  # from an error that `answer` raises
    owner: object


class Entrance:
    """`forward` is what a call of the module comes to, if it has no hooks."""

    def __init__(self, module: GraphModule, forward: Callable[..., Any]) -> None:
        self._module, self._forward, self._native = module, forward, shortcut.extension()
        self._table: dict[bytes, Entry] = {}
        self._shared: list[Any] = [module, None, self._table]  # with the latest entry
        self._of_module: list[Signs] = [signs.NEVER]
        self._version: int | None = None
        self._hold = signs.checker()

    def open(self) -> None:
        """Until the module is next recompiled."""
        if self._native:
            self._native.open_entrance(type(self._module), self._shared)

    def key_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | None:
        """Equal for calls that differ only in their tensors' elements. None for an unusual call."""
        if not self._native or torch_compat.dispatch_modes():
            return None
        if torch_compat.function_modes() and not torch_compat.modes_only_name_a_device():
            return None
        self._note_the_module()
        return self._native.key_of(args, kwargs)  # type: ignore[no-any-return]

    def answer_for(self, key: bytes, owner: object) -> Callable[..., Any] | None:
        """For a call that came the long way, and for which the model has been seen to hold."""
        entry = self._table.get(key)
        is_valid = entry and entry.owner == owner and self._hold(entry.signs[0])
        return entry.answer if entry and is_valid else None

    def admit(
        self,
        key: bytes,
        answer: Callable[..., Any],
        own: list[Signs],
        owner: object = None,
        of_model: Signs = (),
        recover: Recover | None = None,
    ) -> None:
        if len(self._table) >= _MOST_ENTRIES:
            self._table.clear()
        checked = [list(filter(None, own)), self._of_module, of_model]
        entry = Entry(key, checked, answer, recover, owner)
        self._shared[1] = self._table[key] = entry

    def clear(self) -> None:
        self._table.clear()
        self._shared[1] = None

    def _note_the_module(self) -> None:
        """That calling it would do nothing but call `forward`, and that nobody watches."""
        attributes = vars(self._module)
        if (version := torch_compat.dict_version(attributes)) == self._version:
            return
        is_usual = attributes.get("forward") is self._forward
        is_usual &= attributes.get("_compiled_call_impl") is None
        everyone_s = (getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)
        empty = (activity.anywhere, *map(attributes.get, _HOOKS), *everyone_s)
        found = signs.joined([signs.versions([attributes], [version]), *map(signs.items, empty)])
        self._of_module[0], self._version = found if is_usual else signs.NEVER, version

"""Runs a model to see what it reads, writes and returns, and then undoes all that it did."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fused.graph.following.observer import Observer
from fused.graph.following.reach import Reach, Reading
from fused.graph.following.stores import PLAIN, Store, is_same, is_strided, memory_of
from fused.graph.tracing.capture import allow_hugging_face_caches, as_module, detached
from fused.graph.tracing.guards import map_tensors

# Batch and instance norm write to these, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
# Of an output's largest element. Eager may choose other kernels than the graph's ops do.
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_DEFAULT_TOLERANCE = 1e-3


class _Activity(threading.local):
    """Whether this thread's calls of a model are being watched."""

    # The threads of which that is true, for a check that cannot afford to ask.
    anywhere: ClassVar[set[int]] = set()
    is_watching = False

    def __setattr__(self, name: str, value: bool) -> None:
        super().__setattr__(name, value)
        (self.anywhere.add if value else self.anywhere.discard)(threading.get_ident())


activity = _Activity()
Repack = Callable[[Any], Any]
Snapshot = tuple[list[Store], list[tuple[str, Tensor, Tensor]]]


class Write(NamedTuple):
    name: str
    target: Any
    key: Any
    is_library: bool


@dataclass(frozen=True)
class Effect:
    """What one run gave, and what it left in each storage that it wrote to."""

    outputs: list[Any]
    written: dict[torch.UntypedStorage, Tensor]
    objects: list[Any]  # in the result, tensors included

    @property
    def classes(self) -> set[type]:
        """Which a library may rebuild wrongly."""
        return {type(each) for each in self.objects if not isinstance(each, Tensor)}


class _TensorWrites(TorchDispatchMode):
    """Copies each storage that was there before the run, before it is first written to."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        self.saved: dict[torch.UntypedStorage, Tensor] = {}
        self.reads_numbers = False
        self._fresh: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload):
            with self._observer.muted:  # A graph runs a custom op's own code too.
                return self._run(op, args, kwargs or {})
        if op is torch.ops.higher_order.cond:  # The graph has the other branch as well.
            with self:
                results = [branch(*args[3]) for branch in args[1:3]]
            return results[0 if args[0] else 1]
        return op(*args, **kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        parameters = op._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            if parameter.is_write or parameter.name in _STATISTICS:
                for tensor in filter(is_strided, pytree.tree_leaves(given.get(parameter.name))):
                    storage = tensor.untyped_storage()
                    if storage not in self._fresh and storage not in self.saved:
                        self.saved[storage] = _whole(storage, tensor.dtype).clone()
        result = op(*args, **kwargs)
        is_literal = op is torch.ops.aten.lift_fresh.default
        self._fresh |= _storages(result) - _storages(() if is_literal else (args, kwargs))
        self.reads_numbers |= isinstance(result, int | float | complex)
        return result

    def put_back(self) -> None:
        for storage, saved in self.saved.items():
            _whole(storage, saved.dtype)[: len(saved)].copy_(saved)


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in pytree.tree_leaves(tree) if is_strided(leaf)}


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


class Trials:
    """Runs on one model and one set of arguments. Leaving `undone` undoes them.

    `repack` makes a result fit to be traced.
    """

    def __init__(
        self, model: Callable[..., Any], args: Any, kwargs: Any, stops: bool, repack: Repack
    ) -> None:
        self.model, self.args, self.kwargs, self.repack = model, args, kwargs, repack
        self.reads_numbers = False  # whether a tensor's value reached Python
        allow_hugging_face_caches(as_module(model))
        reading = Reading()
        self.reach, self._arguments = Reach(reading, grows=True), Reach(reading, grows=True)
        self.observer = Observer(reading, (self.reach, self._arguments), stops)
        self._tensor_writes = _TensorWrites(self.observer)

    @contextmanager
    def undone(self) -> Iterator[None]:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with ExitStack() as stack:
            stack.callback(setattr, self, "_tensor_writes", self._tensor_writes)
            self._tensor_writes = _TensorWrites(self.observer)
            stack.enter_context(torch.random.fork_rng(devices))
            stack.callback(self._put_back)
            stack.callback(setattr, activity, "is_watching", activity.is_watching)
            activity.is_watching = True
            yield

    def _put_back(self) -> None:
        self._tensor_writes.put_back()
        for reach in (self.reach, self._arguments):
            for store in reach.stores.values():
                store.put_back()
            for _, tensor, alias in _moved(reach.tensors):
                tensor.data = alias
            for generator, state in reach.generators:
                generator.set_state(state)

    def run(self, function: Callable[..., Any], *, watched: bool = False) -> Effect:
        """Call it inside `undone`. `watched` adds what the function reads to the reach."""
        if watched:
            self._add_roots()
        with (
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),  # Compiled code would read unobserved.
            self._tensor_writes,
            self.observer.watching() if watched else nullcontext(),
        ):
            result = function(*self.args, **self.kwargs)
        self.reads_numbers |= self._tensor_writes.reads_numbers
        written = {
            storage: _whole(storage, saved.dtype).clone()
            for storage, saved in self._tensor_writes.saved.items()
        }
        changed = {
            storage: now
            for storage, now in written.items()
            if now.is_meta or not _is_close(now, self._tensor_writes.saved[storage], 0)
        }
        leaves = pytree.tree_leaves(result := self.repack(result))
        outputs = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
        return Effect(outputs, changed, _objects_in(result))

    def snapshot(self) -> Snapshot:
        stores = [replace(store) for store in self.reach.stores.values()]
        return stores, [(path, t, t.detach()) for path, t, _ in self.reach.tensors]

    def writes(self, since: Snapshot | None = None) -> list[Write]:
        """Beside those to the elements of tensors, which a graph makes too."""
        stores, tensors = since or (list(self.reach.stores.values()), self.reach.tensors)
        stores, tensors = (
            [*stores, *self._arguments.stores.values()],
            [*tensors, *self._arguments.tensors],
        )
        return [
            *(
                Write(s.name(key), s.target, key, s.is_library)
                for s in stores
                for key in s.rebound()
            ),
            *(Write(path, tensor, None, False) for path, tensor, _ in _moved(tensors)),
        ]

    def holds(self, container: Any) -> bool:
        """Whether it is the model's or an argument's own, and was not made by the run."""
        stores = (*self.reach.stores.values(), *self._arguments.stores.values())
        return any(store.target is container and store.kind.by_value for store in stores)

    def _add_roots(self) -> None:
        # New tensors each time, or storing an input would not look like a write the second time.
        self.args, self.kwargs = map_tensors(detached, (self.args, self.kwargs))
        self.reach.add_model(self.model)
        for name, given in (*enumerate(self.args), *self.kwargs.items()):
            self._arguments.add(f"argument {name}" if isinstance(name, int) else name, given)


def _moved(tensors: Sequence[tuple[str, Tensor, Tensor]]) -> list[tuple[str, Tensor, Tensor]]:
    """Those that have other memory than their aliases, or another shape."""
    return [(path, t, alias) for path, t, alias in tensors if memory_of(t) != memory_of(alias)]


def _objects_in(result: Any) -> list[Any]:
    found, pending = {}, [result]
    for value in pending:
        if id(value) not in found and not isinstance(value, (type, *PLAIN)):
            found[id(value)] = value
            pending += value.values() if isinstance(value, dict) else ()
            pending += value if isinstance(value, list | tuple) else ()
            pending += getattr(value, "__dict__", {}).values() if not callable(value) else ()
    return list(found.values())


def difference(expected: Effect, found: Effect) -> str | None:
    """How a graph's effect differs from the model's, in words."""
    if lost := expected.classes - found.classes:
        return f"its result has no {min(kind.__name__ for kind in lost)}"
    if len(expected.outputs) != len(found.outputs):
        return f"it has {len(found.outputs)} outputs, not {len(expected.outputs)}"
    for index, (wanted, got) in enumerate(zip(expected.outputs, found.outputs, strict=True)):
        if not _agree(wanted, got):
            return f"output {index} differs"
    writes: Sequence[Any] = [(kept, found.written.get(s)) for s, kept in expected.written.items()]
    if len(writes) != len(found.written) or not all(_agree(*pair) for pair in writes):
        return "it does not write to tensors as the model does"
    return None


def _agree(wanted: Any, got: Any) -> bool:
    if not (isinstance(wanted, Tensor) and isinstance(got, Tensor)):
        return is_same(wanted, got)
    if wanted.is_nested or got.is_nested:
        return wanted.is_nested == got.is_nested
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return False
    tolerance = _TOLERANCE.get(wanted.dtype, _DEFAULT_TOLERANCE)
    return wanted.is_meta or _is_close(got.to_dense(), wanted.to_dense(), tolerance)


def _is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(got, wanted)
    if wanted.itemsize == 1:  # 8-bit floats have no arithmetic.
        got, wanted = got.float(), wanted.float()
    scale = wanted.abs().nan_to_num(0, 0, 0).max().item() if wanted.numel() else 0
    return torch.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)

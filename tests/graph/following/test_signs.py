"""Each kind of sign, under the native check and the one in Python."""

import collections
import types

import pytest
import torch

from fused import torch_compat
from fused.graph.following import signs
from fused.graph.following.stores import ABSENT
from fused.launch import shortcut


@pytest.fixture(params=["native", "python"])
def hold(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(shortcut, "extension", lambda: None)
    elif shortcut.extension() is None:
        pytest.skip("there is no call shortcut")
    return signs.checker()


class Thing:
    def __init__(self):
        self.table, self.queue = {"a": 1.5}, collections.deque("ab")
        self.cell, self.weight = types.CellType(2.5), torch.zeros(2, 2)

    def signs(self):
        return [
            signs.versions([self.table], [torch_compat.dict_version(self.table)]),
            signs.joined([signs.kind(self, Thing), signs.items(self.queue, "ab")]),
            [signs.entry(vars(self), "cell", self.cell), signs.entry(vars(self), "new", ABSENT)],
            signs.field(self.cell, "cell_contents", self.cell.cell_contents),
            signs.field(self.weight, "note", ABSENT),
            signs.answer(lambda: self.weight.requires_grad, False),
            signs.layout(self.weight, with_address=True),
        ]


CHANGES = {
    "version": lambda x: x.table.update(a=2.5),
    "class": lambda x: setattr(x, "__class__", type("Other", (Thing,), {})),
    "order": lambda x: x.queue.rotate(),
    "length": lambda x: x.queue.append("c"),
    "entry": lambda x: setattr(x, "cell", None),
    "lost entry": lambda x: delattr(x, "cell"),
    "new entry": lambda x: setattr(x, "new", None),
    "field": lambda x: setattr(x.cell, "cell_contents", 3.5),
    "lost field": lambda x: delattr(x.cell, "cell_contents"),
    "new field": lambda x: setattr(x.weight, "note", None),
    "answer": lambda x: x.weight.requires_grad_(),
    "strides": lambda x: x.weight.t_(),
    "dtype": lambda x: setattr(x.weight, "data", x.weight.view(torch.int32)),
    "memory": lambda x: setattr(x.weight, "data", x.weight.clone()),
    "freed memory": lambda x: x.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_sign_holds_until_its_change(hold, change):
    thing = Thing()
    noted = thing.signs()
    thing.weight += 1
    assert hold(noted)
    CHANGES[change](thing)
    assert not hold(noted)


def test_an_interruption_is_not_taken_for_a_change(hold):
    def interrupted():
        raise KeyboardInterrupt

    assert not hold(signs.NEVER)
    with pytest.raises(KeyboardInterrupt):
        hold(signs.answer(interrupted, None))

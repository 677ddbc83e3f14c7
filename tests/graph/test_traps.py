import pytest

from tests.graph import traps
from tests.graph.support import FRONT_ENDS


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", traps.CASES)
def test_behaves_as_eager(name, front_end):
    made = []
    traps.judge(name, lambda model, args: made.append(front_end(model, args)) or made[0])
    assert made[0].ops or not name.startswith("ok_")


@pytest.mark.parametrize("name", traps.CASES)
def test_the_trap_catches_the_faulty_fusion(name):
    with pytest.raises((AssertionError, RuntimeError)):
        traps.judge(name, lambda model, _: model.wrong)

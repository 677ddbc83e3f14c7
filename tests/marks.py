"""Which of a test's parameters `make test` leaves to `make test-all`."""

import pytest


def exhaustive_unless(is_routine, values):
    return [pytest.param(v, marks=[pytest.mark.exhaustive] * (not is_routine(v))) for v in values]

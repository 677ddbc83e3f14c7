import pytest
import torch

import fused


@pytest.fixture(autouse=True)
def _seeded_without_gradients(threads):
    threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["fuse", "optimize"])
def speed_up(request):
    return getattr(fused, request.param)

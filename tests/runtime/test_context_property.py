"""A seeded walk through everything that can happen to the cache. Each request's logits must equal its own run alone."""

import pytest

from tests.support import runs_on
from tests.support.emulator import MASK_FAULTS
from tests.support.walks import walk


@runs_on("backend", ["chip", "card"], when_slow=["sim", "axengine"])
def test_every_request_equals_its_own_run_alone(backend, drivers, cold, tmp_path, request):
    walk(backend, drivers.get(request.node.callspec.params["backend"]), cold, tmp_path, examples=8)


@pytest.mark.parametrize("fault", MASK_FAULTS)
@pytest.mark.parametrize("backend", ["card"], indirect=True)
def test_that_also_holds_where_masks_fail(backend, drivers, cold, tmp_path, fault):
    drivers["card"][fault] = 1
    walk(backend, drivers["card"], cold, tmp_path, examples=5)

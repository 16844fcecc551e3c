"""Real NIXL, which finds regions by their addresses, behind the cache."""

import importlib.util
import json

import pytest

BY_ADDRESS, NO_OVERLAP = {"by_address": True}, {"overlap": False, "alignment": 1}


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["auto", "owner"])
@pytest.mark.parametrize("traits", [BY_ADDRESS, NO_OVERLAP], ids=["by_address", "no_overlap"])
def test_every_transfer_into_a_fresh_tensor_succeeds(program, traits, cache):
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("nixl-cu12 is not installed")
    printed = program("nixl_receive", json.dumps(traits), cache).stdout
    assert json.loads(printed.splitlines()[-1]) == {"DONE": 300}

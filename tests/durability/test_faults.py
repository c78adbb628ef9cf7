import asyncio

import pytest

from faults import survive
from fuzz import fuzz_log, fuzz_wire


def test_nothing_acknowledged_is_lost(tmp_path):
    assert min(survive(tmp_path, kills=6, seed=0).values()) > 0


@pytest.mark.parametrize(("fuzz", "rounds"), [(fuzz_wire, 4000), (fuzz_log, 200)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_short_fuzz(tmp_path, fuzz, rounds):
    assert min(asyncio.run(fuzz(tmp_path, iter(range(rounds)), seed=0)).values()) > rounds / 20

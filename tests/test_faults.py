from faults import survive


def test_nothing_acknowledged_is_lost(tmp_path):
    assert min(survive(tmp_path, kills=6, seed=0).values()) > 0

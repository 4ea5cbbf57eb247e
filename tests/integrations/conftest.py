import pytest


def pytest_itemcollected(item):
    """pytest calls this for the tests of this folder only."""
    item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()

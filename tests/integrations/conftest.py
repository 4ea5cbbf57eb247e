import pytest


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()

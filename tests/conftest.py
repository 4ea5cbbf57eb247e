import pytest
import torch

pytest.register_assert_rewrite("table")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[False, True], ids=["denormals", "flush"])
def flush_denormal(request):
    torch.set_flush_denormal(request.param)
    yield
    torch.set_flush_denormal(False)

"""`offload=True`. On the CPU, the staging runs between two places in the same memory."""

from collections import deque

import pytest
import torch
from table import (
    DEVICE,
    EVERY_BACKEND,
    NATIVE,
    OPTIMIZERS,
    assert_identical,
    over,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.backends import staging
from lowbit.engine import plan
from lowbit.gradients.gradient_tensor import holder_of
from lowbit.memory import state_bytes

SHAPES = [(40, 301), (3, 9000), (8, 8), (0, 5), (64, 128)]


class LateQueue:
    """As unhelpful as a stream may be: nothing runs until something waits for it."""

    launches = []  # noqa: RUF012

    def __init__(self, device, current=False):
        self.work, self.done = deque(), 0

    def copy(self, copies):
        self.work.append(lambda: [target.copy_(source) for target, source in copies])

    def launch(self, kernel, jobs):
        self.work.append(lambda: kernel.launch(jobs))
        self.launches.append(jobs)

    def mark(self):
        return self, self.done + len(self.work)

    def wait(self, mark):
        self.work.append(lambda: mark[0].finish(mark[1]))

    def finish(self, until=float("inf")):
        while self.work and self.done < until:
            self.done += 1
            self.work.popleft()()


class HastyQueue(LateQueue):
    """The other extreme, for the streams that copy: each copy runs as early as it may."""

    def copy(self, copies):
        super().copy(copies)
        self.finish()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 1 << 15)
    if DEVICE == "cpu":
        monkeypatch.setattr(staging, "has_own_memory", lambda device: True)
    yield
    plan._plans.clear()
    plan.staged_kernel.cache_clear()


def assert_no_difference(make, params, steps=3):
    plain, offloaded = make(params), make(twins(params), offload=True)
    train(plain, offloaded, steps=steps)
    assert_identical(snapshot(offloaded), snapshot(plain))
    return offloaded


@over(OPTIMIZERS, ["auto8", "auto4", "fp32"], NATIVE)
def test_offload_changes_no_bit(setup):
    params = weights(*SHAPES)
    params[-1].data = params[-1].data.t()
    optimizer = assert_no_difference(setup.ours, params)
    tensors = [
        x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ]
    assert all(x.is_cpu for x in tensors)
    assert DEVICE == "cpu" or all(x.is_pinned() for x in tensors if x.numel() > 4)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_offload_changes_no_bit_with_residuals_and_clipping(backend):
    def make(params, **extra):
        return lowbit.AdamW(params, master_bits=32, max_grad_norm=1.0, backend=backend, **extra)

    assert_no_difference(make, weights((17, 301), dtype=torch.bfloat16), steps=2)


def test_offload_changes_no_bit_with_one_scale_for_the_tensor():
    assert_no_difference(
        lambda x, **more: lowbit.AdamW(x, block_size="tensor", **more), weights(*SHAPES)
    )


@pytest.mark.skipif(DEVICE != "cpu", reason="stands in for a GPU's streams")
@pytest.mark.parametrize("queue", [LateQueue, HastyQueue])
def test_the_streams_wait_for_each_other_and_the_buffers_are_bounded(queue, monkeypatch):
    monkeypatch.setattr(staging, "Queue", queue)
    LateQueue.launches.clear()
    optimizer = assert_no_difference(lowbit.AdamW, weights((300, 1000), (1, 200000)), steps=2)
    assert len(LateQueue.launches) > 2 * state_bytes(optimizer) / staging.BATCH_BYTES
    codes = "exp_avg:ratio8:128:codes"
    staged = [job.tensors[codes].untyped_storage() for jobs in LateQueue.launches for job in jobs]
    assert max(storage.nbytes() for storage in staged) <= 3 * staging.BATCH_BYTES


def trained_with_sums(offload, between=lambda optimizer: None, **options):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(x, 300, dtype=torch.bfloat16) for x in (301, 9))
    lowbit.quantize_weights(layers)
    params = list(layers.parameters())
    optimizer = lowbit.AdamW(params, gradients="quantized", offload=offload, **options)
    for _ in range(3):
        for _ in range(2):
            torch.autograd.backward(params, [torch.randn_like(x) for x in params])
            params[0].grad[3].zero_()
        norm = torch.nn.utils.clip_grad_norm_(params, 2.0)
        between(optimizer)
        optimizer.step()
    return layers.state_dict(), optimizer.state_dict(), norm, optimizer.grad_norm


@pytest.mark.parametrize(
    "queue", [staging.Queue, LateQueue, HastyQueue][: 3 if DEVICE == "cpu" else 1]
)
@pytest.mark.parametrize(
    "options", [{"factored": True}, {"max_grad_norm": 1.0, "bits": 32}], ids=str
)
def test_offloaded_sums_change_no_bit(queue, options, monkeypatch):
    monkeypatch.setattr(staging, "Queue", queue)
    assert_identical(trained_with_sums(True, **options), trained_with_sums(False, **options))


def test_offload_may_be_switched_while_there_are_sums():
    def switch(optimizer):
        optimizer.defaults["offload"] = not optimizer.defaults["offload"]

    assert_identical(trained_with_sums(True, switch), trained_with_sums(False))


@pytest.mark.skipif(DEVICE != "cpu", reason="stands in for a GPU's streams")
def test_no_kernel_is_given_an_offloaded_sum_itself(monkeypatch):
    monkeypatch.setattr(staging, "Queue", LateQueue)
    [param] = weights((300, 1000))
    optimizer = lowbit.AdamW([param], gradients="quantized", offload=True, max_grad_norm=1.0)

    def staged_codes(action):
        LateQueue.launches.clear()
        action()
        codes = [job.tensors[name] for jobs in LateQueue.launches for job in jobs]
        assert max(x.untyped_storage().nbytes() for x in codes) <= 3 * staging.BATCH_BYTES
        return sum(x.numel() for x in codes) / param.numel()

    param.backward(torch.randn_like(param))
    name = next(key for key in holder_of(param.grad).tensors if key.endswith("codes"))
    assert staged_codes(lambda: param.backward(torch.randn_like(param))) == 1
    assert staged_codes(param.grad.norm) == 1
    assert staged_codes(optimizer.step) == 2  # for the norm, and for the update


@pytest.mark.parametrize("saved_with", [False, True])
@pytest.mark.parametrize("source", ["state_dict", "dense_state_dict"])
def test_checkpoints_load_with_it_on_or_off(saved_with, source):
    first = lowbit.AdamW(weights(*SHAPES), offload=saved_with)
    train(first)
    saved = through_file(getattr(first, source)())
    assert "offload" not in saved["param_groups"][0]
    resumed = [lowbit.AdamW(twins(params_of(first)), offload=x) for x in (False, True)]
    for optimizer in resumed:
        optimizer.load_state_dict(saved)
    assert [optimizer.defaults["offload"] for optimizer in resumed] == [False, True]
    train(*resumed)
    resumed[0].defaults["offload"], resumed[1].defaults["offload"] = True, False
    train(*resumed)
    assert_identical(*map(snapshot, resumed))


@pytest.mark.parametrize("source", ["state_dict", "dense_state_dict"])
def test_loading_never_puts_the_whole_state_on_the_device(source, monkeypatch):
    first = lowbit.AdamW(weights(*[(256, 256)] * 32), offload=True)
    train(first, steps=1)
    saved = getattr(first, source)()
    if DEVICE == "cpu":  # nothing that has been on the meta device can come back from it
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        params = [torch.nn.Parameter(p.to("meta")) for p in params_of(first)]
        second = lowbit.AdamW(params, offload=True, bits=8 if source == "state_dict" else 32)
        second.load_state_dict(saved)
        assert_identical(getattr(second, source)()["state"], saved["state"])
        return
    lowbit.AdamW(params_of(first), offload=True).load_state_dict(saved)  # compiles
    torch.cuda.reset_peak_memory_stats()
    first.load_state_dict(saved)
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < state_bytes(first) / 4
    )


def test_offload_is_an_option_of_the_whole_optimizer():
    with pytest.raises(ValueError, match="offload must be one of False, True"):
        lowbit.AdamW(weights((4,)), offload="cpu")
    with pytest.raises(ValueError, match="offload is an option of the whole optimizer"):
        lowbit.AdamW([{"params": weights((4,)), "offload": True}])

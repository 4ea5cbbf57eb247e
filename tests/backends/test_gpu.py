"""What only a GPU can show: hidden waiting, streams and memory."""

import contextlib

import pytest
import torch
from table import DEVICE, NATIVE, assert_identical, over, params_of, train, twins, weights

import lowbit

pytestmark = [
    pytest.mark.skipif(DEVICE != "cuda", reason="needs LOWBIT_TEST_DEVICE=cuda"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@contextlib.contextmanager
def never_waiting():
    """torch reports the waits that it knows of. Any other would outlast the busy device."""
    torch.cuda._sleep(10**9)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


@over(["adamw", "sgd", "lamb"], ["auto8", "fp32"], NATIVE)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_step_never_waits_for_the_device(setup, limit):
    lr = torch.tensor(1e-3)
    params = weights((64, 512), (300, 16), (67, 101), (1, 7))
    params.append(torch.nn.Parameter(torch.randn(300, 70).t()))
    optimizer = setup.ours(params, lr=lr, max_grad_norm=limit)
    plain = setup.ours(twins(params), lr=1e-3, max_grad_norm=limit)
    train(optimizer, plain, steps=3)
    lr.mul_(4)
    plain.param_groups[0]["lr"] *= 4
    with never_waiting():
        optimizer.step()
    plain.step()
    torch.testing.assert_close(params, params_of(plain))


@pytest.mark.filterwarnings("ignore:step_in_backward has stepped")
@pytest.mark.parametrize("gradients", ["quantized", "backward"])
def test_clipping_in_a_gradient_mode_never_waits_for_the_device(gradients):
    [param] = weights((64, 512))
    optimizer = lowbit.AdamW([param], gradients=gradients)
    for step in range(5):
        with never_waiting() if step == 4 else contextlib.nullcontext():
            param.square().sum().backward()
            torch.nn.utils.clip_grad_norm_([param], 0.1)
            optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 5


@pytest.mark.parametrize(("bits", "most_bytes"), [(8, 2.07), (4, 1.08)])
def test_peak_memory_is_that_of_the_state(bits, most_bytes):
    params = weights(*[(4096, 4096)] * 8)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = lowbit.AdamW(params, bits=bits, max_grad_norm=1.0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        optimizer.step()
    peak = torch.cuda.max_memory_allocated() - before
    assert 0 < peak < most_bytes * sum(param.numel() for param in params) + 16e6


@pytest.mark.parametrize(("offload", "most_bytes"), [(False, 3.1), (True, 1.03)])
def test_the_card_holds_only_8_bit_weights_beside_offloaded_sums(offload, most_bytes):
    before = torch.cuda.memory_allocated()
    model = torch.nn.ModuleList(torch.nn.Embedding(4096, 4096) for _ in range(8)).bfloat16()
    lowbit.quantize_weights(model)
    params = list(model.parameters())
    optimizer = lowbit.AdamW(params, factored=True, gradients="quantized", offload=offload)
    for _ in range(2):
        optimizer.step()
        for param in params * 2:
            param.backward(torch.randn_like(param))
        torch.nn.utils.clip_grad_norm_(params, 1.0)
    held = torch.cuda.memory_allocated() - before
    assert 0 < held < most_bytes * sum(param.numel() for param in params) + 2e6


@pytest.mark.skipif(torch.__version__ < "2.13", reason="8-bit weights are refused before")
def test_offload_model_keeps_a_few_blocks_on_the_card_and_has_the_same_losses():
    def losses_and_peak(is_offloaded):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))
        lowbit.quantize_weights(model)
        lowbit.offload_model(model, DEVICE, blocks=model) if is_offloaded else model.to(DEVICE)
        optimizer = lowbit.AdamW(model.parameters(), 1e-5, factored=True, gradients="quantized")
        inputs, losses = torch.randn(8, 1024).to(DEVICE), []
        for i in range(6):
            if i == 4:  # by now cuBLAS has its workspace, and the kernels have checked themselves
                torch.cuda.reset_peak_memory_stats()
            (loss := model(inputs).square().mean()).backward()
            losses.append(loss.item())
            if i % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        return losses, torch.cuda.max_memory_allocated()

    try:
        with torch.device("cpu"):
            (found, peak), (expected, whole_peak) = map(losses_and_peak, (True, False))
    finally:
        torch.distributed.destroy_process_group()
    assert found == pytest.approx(expected, rel=0.02)
    assert whole_peak - peak > 2.5 * 64 * 1024**2  # bytes, of the 3.07 for each parameter


@over(["adamw", "lamb"], ["auto8"])
def test_a_step_runs_on_the_current_stream(setup):
    side, plain = setup.ours(weights((64, 512))), setup.ours(weights((64, 512)))
    [a], [b] = params_of(side), params_of(plain)
    b.data.copy_(a.data)
    train(side, plain, steps=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a step on another stream would overtake the new gradient
        a.grad.neg_()
        side.step()
    torch.cuda.synchronize()
    b.grad.neg_()
    plain.step()
    assert_identical(a, b)


@pytest.mark.filterwarnings("ignore:.*back end is not available")  # the CPU may lack llvmlite
def test_every_gpu_and_the_cpu_in_one_optimizer():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    start, grad = torch.randn(2, 64, 512)
    params = [torch.nn.Parameter(start.to(device, copy=True)) for device in devices]
    for param in params:
        param.grad = grad.to(param.device)
    lowbit.AdamW(params, lr=torch.tensor(0.1)).step()
    expected = start * 0.999 - 0.1 * grad / (grad.abs() + 1e-8)
    for param in params:
        torch.testing.assert_close(param.to(start.device), expected, atol=1e-5, rtol=0)

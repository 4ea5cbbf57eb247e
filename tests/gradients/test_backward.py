"""step_in_backward and quantize_gradients."""

import copy
import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from table import (
    TWO_BITS,
    assert_identical,
    error,
    feed,
    lacking,
    over,
    params_of,
    snapshot,
    twins,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import quantize_gradients, step_in_backward
from lowbit.gradients.gradient_tensor import holder_of

modes = pytest.mark.parametrize("mode", [step_in_backward, quantize_gradients])


class Net(nn.Module):
    """Its output layer is its embedding, one layer runs twice, and one never."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.table, self.reentrant = nn.Embedding(80, 64), reentrant
        self.layer = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())
        self.unused = nn.Linear(4, 4)

    def forward(self, tokens):
        x = self.table(tokens)
        for _ in range(2):
            x = x + checkpoint(self.layer, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(x @ self.table.weight.T / 8, tokens.roll(1))


def batch():
    return torch.randint(80, (32,))


@over(lacking(coupled_by="totals"), ["auto8", "auto4", "fp32", TWO_BITS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_stepping_in_backward_is_bit_identical(setup, dtype):
    nets = [Net().to(dtype)]
    nets.append(copy.deepcopy(nets[0]))
    optimizers = [setup.ours(lowbit.param_groups(net, 0.1), master_bits=24) for net in nets]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.8) for x in optimizers]
    handle = step_in_backward(optimizers[0])
    for step in range(4):
        tokens = batch()
        for net, optimizer, schedule in zip(nets, optimizers, schedules, strict=True):
            optimizer.zero_grad()
            net(tokens).backward()
            freed = all(param.grad is None or holder_of(param.grad) for param in net.parameters())
            assert freed == (net is nets[0] and step < 3)
            optimizer.step()
            schedule.step()
        assert_identical(*map(snapshot, optimizers))
        if step == 2:
            handle.remove()


@modes
def test_only_one_gradient_is_alive_at_a_time(mode):
    net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    seen, alive = [], []

    def count(param):
        seen.append(weakref.ref(param.grad))
        alive.append(sum(ref() is not None for ref in seen))

    for param in net.parameters():
        param.register_post_accumulate_grad_hook(count)
    optimizer = lowbit.AdamW(net.parameters())
    mode(optimizer)
    net(torch.ones(64)).sum().backward()
    assert alive == [1] * 4


@modes
def test_the_mode_runs_after_hooks_that_are_registered_before_and_after_it(mode):
    param = nn.Parameter(torch.zeros(4))
    optimizer = lowbit.SGD([param], lr=1.0)

    def multiply_by(factor):
        def hook(tensor):
            tensor.grad *= factor

        return param.register_post_accumulate_grad_hook(hook)

    def movement():
        before = param[0].item()
        param.sum().backward()
        optimizer.step(), optimizer.zero_grad()
        return before - param[0].item()

    earlier = multiply_by(2)
    with mode(optimizer):
        later = multiply_by(3)
        assert movement() == 6
        multiply_by(5)
        assert movement() == 30
        earlier.remove(), later.remove()
        assert movement() == 5
    multiply_by(7)
    assert movement() == 35
    with mode(optimizer):
        multiply_by(11)
        assert movement() == 385


@modes
def test_capturing_backward_in_a_cuda_graph_raises(mode):
    """The capture is emulated, so that this runs without a GPU."""
    [param] = weights((4,))
    optimizer = lowbit.SGD([param])
    mode(optimizer)
    param.sum().backward()  # a capture comes after a warm-up
    optimizer.step()
    before = snapshot(optimizer)
    capturing = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with (
        mock.patch.multiple(torch.cuda, **capturing),
        pytest.raises(RuntimeError, match="cannot work with a backward pass in a CUDA graph"),
    ):
        param.sum().backward()
    assert_identical(snapshot(optimizer), before)


@modes
def test_a_cuda_graph_that_was_captured_before_the_mode_warns(mode, monkeypatch):
    class EmulatedGraph:
        """Like a real one, it writes to the memory that `.grad` had at the capture."""

        def __init__(self):
            param.sum().backward()
            self.gradient = param.grad

        def replay(self):
            self.gradient.fill_(1)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    param = nn.Parameter(torch.zeros(4))
    optimizer, graph = lowbit.SGD([param], lr=1.0), EmulatedGraph()
    with mode(optimizer):
        graph.replay(), optimizer.step()
        graph.replay()
        with pytest.warns(UserWarning, match="cannot work with a backward pass in a CUDA graph"):
            optimizer.step()
    with mode(optimizer):  # It now begins with no gradients, so no graph can be writing to them.
        optimizer.step()
    assert param.tolist() == [-1.0] * 4


@pytest.mark.parametrize("cause", ["accumulation", "reentrant", "by hand"])
def test_a_second_gradient_raises(cause):
    net = Net(reentrant=cause == "reentrant")
    optimizer = lowbit.AdamW(net.named_parameters())
    step_in_backward(optimizer)
    if cause != "reentrant":
        net(batch()).backward()
    if cause == "by hand":
        net.table.weight.grad = torch.ones(80, 64)
    with pytest.raises(RuntimeError, match=r"parameter '(layer|table).*second gradient"):
        optimizer.step() if cause == "by hand" else net(batch()).backward()
    assert all(state["step"] == 1 for state in optimizer.state.values())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_retry_after_an_exception_in_backward_names_the_cause_and_a_way_on(set_to_none):
    first, last = (nn.Parameter(torch.zeros(1, 4)) for _ in range(2))
    optimizer = lowbit.SGD([first, last], lr=1.0, gradients="backward")

    def backward():
        (first.clone() + last).sum().backward()

    with first.register_hook(mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        backward()
    optimizer.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match=r"zero_grad\(\) cannot undo.*exception.*call step"):
        backward()
    with nullcontext() if set_to_none else pytest.warns(UserWarning, match="discards nothing"):
        optimizer.step()
    backward(), optimizer.step()
    assert (first[0, 0], last[0, 0]) == (-1, -2)


def test_short_vectors_step_together_at_the_end_of_backward():
    shapes = (4,), (), (5,), (1, 4), (20_000,)
    first, *params = (nn.Parameter(torch.zeros(shape)) for shape in shapes)
    optimizer = lowbit.SGD([first, *params], lr=1.0, gradients="backward")
    have_moved = []
    first.register_hook(lambda _: have_moved.extend(bool(x.any()) for x in params))
    with mock.patch.object(optimizer.step_engine, "step", wraps=optimizer.step_engine.step) as step:
        sum(x.sum() for x in (first, *params)).backward()
    assert (have_moved, step.call_count) == ([False, False, True, True], 3)
    for param in first, *params:
        assert (param == -1).all()
        assert param.grad.norm().item() == pytest.approx(param.numel() ** 0.5)


@pytest.mark.parametrize("discards", [True, False])
def test_a_vector_that_waits_when_backward_fails_keeps_a_plain_gradient(discards):
    first, last = (nn.Parameter(torch.zeros(4)) for _ in range(2))
    optimizer = lowbit.SGD([first, last], lr=1.0, gradients="backward")
    with first.register_hook(mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        (first.clone() + last).sum().backward()
    optimizer.zero_grad() if discards else optimizer.step()
    (first + last).sum().backward(), optimizer.step()
    assert (first[0], last[0]) == (-1, -1 if discards else -2)


@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_a_learning_rate_set_after_backward_raises(lr):
    [param] = weights((4,))
    optimizer = lowbit.SGD([param], lr=lr(1.0))
    step_in_backward(optimizer)
    param.sum().backward()
    optimizer.param_groups[0]["lr"] *= 2
    with pytest.raises(RuntimeError, match="'lr' changed after backward"):
        optimizer.step()


def test_what_cannot_step_in_backward_raises():
    [param] = weights((16, 512))
    with pytest.raises(RuntimeError, match="cannot work with max_grad_norm"):
        step_in_backward(lowbit.AdamW([param], max_grad_norm=1.0))
    with pytest.raises(RuntimeError, match="shares memory"):
        step_in_backward(lowbit.AdamW([param, nn.Parameter(param.data)]))
    optimizer = lowbit.AdamW([param])
    step_in_backward(optimizer)
    optimizer.defaults["max_grad_norm"] = 1.0
    with pytest.raises(RuntimeError, match="cannot work with max_grad_norm"):
        param.sum().backward()


@modes
def test_one_mode_at_a_time_and_only_on_our_optimizers(mode):
    [param] = weights((4,))
    first, second = lowbit.AdamW([param]), lowbit.AdamW([param])
    with pytest.raises(TypeError, match=r"lowbit optimizer, not a torch\.optim"):
        mode(torch.optim.AdamW([param]))
    with pytest.raises(TypeError, match=r"not a types\.SimpleNamespace"):  # it may read .grad
        mode(SimpleNamespace(optimizer=first))
    with mode(first) as handle:
        with pytest.raises(RuntimeError, match="already"):
            quantize_gradients(first)
        with pytest.raises(RuntimeError, match="another optimizer's"):
            second.step()
    mode(first)
    handle.remove()  # a second time, which must not end the new mode
    param.sum().backward()
    assert holder_of(param.grad)


@modes
def test_a_mode_ends_with_its_optimizer_and_is_not_copied(mode):
    [param] = weights((4,))
    optimizer = lowbit.AdamW([param])
    mode(optimizer)
    [copied] = params_of(copy.deepcopy(optimizer))
    del optimizer
    gc.collect()
    (param + copied).sum().backward()
    assert param.grad.tolist() == copied.grad.tolist() == [1.0] * 4


@modes
def test_added_and_unfrozen_parameters_and_loaded_groups_are_followed(mode):
    params = [nn.Parameter(torch.zeros(4), requires_grad=i != 1) for i in range(3)]
    optimizer = lowbit.SGD(params[:2], lr=1.0)
    mode(optimizer)
    optimizer.add_param_group({"params": params[2]})
    params[1].requires_grad_()
    for _ in range(2):
        sum(params).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["lr"] = 2.0
    assert [param[0].item() for param in params] == [-3, -3, -2]
    assert all(param.grad is None for param in params)


@modes
@pytest.mark.parametrize("popped", [0, 1])
def test_a_group_that_is_popped_between_steps_gets_ordinary_gradients(mode, popped):
    params = [nn.Parameter(torch.zeros(4)) for _ in range(2)]
    optimizer = lowbit.SGD([{"params": param} for param in params], lr=1.0)
    mode(optimizer)
    for step in range(3):
        sum(params).sum().backward()
        optimizer.step()
        if not step:
            optimizer.param_groups.pop(popped)
    assert (params[popped][0], params[1 - popped][0]) == (-1, -3)
    assert type(params[popped].grad) is torch.Tensor
    assert params[popped].grad.tolist() == [2] * 4


@modes
def test_a_step_with_no_gradients_changes_nothing(mode):
    [param] = weights((16, 512))
    optimizer = lowbit.AdamW([param], max_grad_norm=1.0 if mode is quantize_gradients else None)
    mode(optimizer)
    for _ in range(2):
        before = snapshot(optimizer)
        optimizer.step()
        assert_identical(snapshot(optimizer), before)
        param.sum().backward()
        optimizer.step()
    assert optimizer.state[param]["step"] == 2


@modes
@pytest.mark.filterwarnings("ignore:step_in_backward has stepped")
def test_gradients_and_the_model_are_freed_without_the_garbage_collector(mode):
    def use_and_drop():
        net = nn.Linear(128, 64)
        optimizer = lowbit.AdamW(net.parameters())
        mode(optimizer)
        net.weight.register_post_accumulate_grad_hook(lambda _: None)
        for steps in (True, False):
            net(torch.ones(128)).sum().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            net.weight.grad[:3].clamp_(-1, 1)
            holder = weakref.ref(holder_of(net.weight.grad))
            if steps:
                optimizer.step()
                assert holder() is None
        return [holder, *map(weakref.ref, (net, net.weight, optimizer))]

    use_and_drop()  # so that what only a first use does, such as importing, is left out
    gc.disable()
    try:
        assert [ref() for ref in use_and_drop()] == [None] * 4
    finally:
        gc.enable()


@modes
def test_closures_and_torch_compile(mode):
    torch.compiler.reset()
    nets = [nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))]
    nets.append(copy.deepcopy(nets[0]))
    optimizers, inputs = [lowbit.AdamW(net.parameters()) for net in nets], torch.randn(8, 16)
    mode(optimizers[0])
    compiled = torch.compile(nets[0], backend="aot_eager")
    for _ in range(2):
        optimizers[0].step(lambda: compiled(inputs).sum().backward())
        optimizers[1].step(lambda: nets[1].zero_grad() or nets[1](inputs).sum().backward())
    torch.testing.assert_close(*map(params_of, optimizers))


@over(formats=["auto8", "auto4", "dynamic2048sr", "fp32"])
def test_one_byte_gradients_follow_torch_with_micro_batches_and_clipping(setup):
    ours = weights((16, 512), (70, 101), (1, 9))
    theirs, start = twins(ours), twins(ours)
    optimizer, truth = setup.ours(ours, max_grad_norm=100.0), setup.torchs(theirs)
    quantize_gradients(optimizer)
    for step in range(20):
        for a, b in [*zip(ours, theirs, strict=True)] * 3:
            grad = (torch.randn_like(a) + 0.3) * (0.1 + step % 2)
            feed(a, grad)
            feed(b, grad)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 100.0)
        optimizer.step()
        truth.step()
        truth.zero_grad()  # ours needs none
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=0.005)
    assert max(map(error, ours, theirs, start)) < setup.tolerance + 0.03  # the gradients' own

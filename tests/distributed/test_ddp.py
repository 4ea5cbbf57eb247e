"""DDP, ZeroRedundancyOptimizer and compressed gradients. Each `_function` runs on every rank."""

import copy
import functools
import math
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from table import assert_identical, error, snapshot, through_file
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit.distributed import compress_gradients
from lowbit.memory import state_bytes

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Linear(100, 300), nn.Tanh(), nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 1)]
    return DistributedDataParallel(nn.Sequential(*layers).to(dtype), bucket_cap_mb=0.1)


def loss_of(model, step):
    inputs = torch.randn(
        8, 100, generator=torch.Generator().manual_seed(step * 9 + dist.get_rank())
    )
    return model(inputs.to(model.module[0].weight.dtype)).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def assert_same_on_all_ranks(value):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    for other in everyones:
        assert_identical(other, value)


def gradient(model):
    return torch.cat([param.grad.flatten() for param in model.parameters()])


def _replicas():
    for compressed in (False, True):
        model = network(torch.bfloat16)
        start, optimizer = copy.deepcopy(model.state_dict()), lowbit.AdamW(model.parameters())
        if compressed:
            compress_gradients(model)
        torch.manual_seed(dist.get_rank())
        train(model, optimizer, range(10))
        assert_same_on_all_ranks(snapshot(optimizer))
        assert not any(map(torch.equal, start.values(), model.state_dict().values()))


def test_replicas_with_bf16_weights_stay_identical():
    ranks.run(3, _replicas)


def _zero(path, saving):
    """Saves after 3 steps. Resumed or not, on 2 ranks it must end in the same bits."""
    model = network(torch.bfloat16)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), lowbit.AdamW, lr=1e-3)
    if saving:
        train(model, optimizer, range(3))
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], path / "saved")
        train(model, optimizer, range(3, 6))
        torch.save(model.state_dict(), path / f"end{dist.get_rank()}")
        return
    weights, state = torch.load(path / "saved", weights_only=True)
    plain_model = network(torch.bfloat16)
    plain = lowbit.AdamW(plain_model.parameters(), lr=1e-3)
    plain_model.load_state_dict(weights), plain.load_state_dict(state)
    model.load_state_dict(weights), optimizer.load_state_dict(state)
    optimizer.state.clear()  # the wrapper's own float copy of the codes
    train(model, optimizer, range(3, 6)), train(plain_model, plain, range(3, 6))
    assert_identical(model.state_dict(), plain_model.state_dict())
    if dist.get_world_size() == 2:
        assert_identical(model.state_dict(), torch.load(path / "end0", weights_only=True))
    dist.all_reduce(held := torch.tensor(state_bytes(optimizer) + state_bytes(optimizer.optim)))
    assert held == state_bytes(plain)

    clipping = ZeroRedundancyOptimizer(model.parameters(), lowbit.AdamW, max_grad_norm=1.0)
    with pytest.raises(RuntimeError, match="only this rank's gradients"):
        train(model, clipping, [0])


def test_zero_redundancy_resumes_on_any_world_size_and_refuses_to_clip(tmp_path):
    ranks.run(2, _zero, tmp_path, True)
    for world_size in (2, 3):
        ranks.run(world_size, _zero, tmp_path, False)


def _accuracy_and_bytes():
    exact, model = network(), network()
    compress_gradients(model)
    loss_of(exact, 0).backward()
    total = torch.zeros_like(gradient(exact))
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", side_effect=AssertionError),
    ):
        for _ in range(steps := 30):
            model.zero_grad()
            loss_of(model, 0).backward()
            assert 0 < error(gradient(model), gradient(exact)) < 0.06
            total += gradient(model)
    # Without feedback the same rounding would repeat, and the mean be no better than one step.
    assert error(total / steps, gradient(exact)) < 0.003
    assert_same_on_all_ranks(total)
    others = dist.get_world_size() - 1
    sent = sum(call.args[1].nbytes * others / (others + 1) for call in scatter.call_args_list)
    sent += sum(call.args[1].nbytes * others for call in gather.call_args_list)
    ring = 2 * others / (others + 1) * gradient(exact).nbytes  # the least that fp32 can send
    assert sent / steps < ring / 3.5


@pytest.mark.parametrize("world_size", [2, 5])
def test_compression_has_no_lasting_error_and_sends_a_quarter(world_size):
    ranks.run(world_size, _accuracy_and_bytes)


def _overflow():
    model = network()
    hook, optimizer = compress_gradients(model), lowbit.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step, bad in enumerate([None, math.inf, None, math.nan, None]):
        optimizer.zero_grad()
        before, scale = snapshot(optimizer)[0], scaler.get_scale()
        spoilt = bad is not None and dist.get_rank() == 1
        with model.module[2].weight.register_hook(
            lambda grad, bad=bad, spoilt=spoilt: (
                grad.put(torch.tensor(777), torch.tensor(bad)) if spoilt else grad
            )
        ):
            scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == (scale if bad is None else scale / 2)
        assert torch.equal(before[0], model.module[0].weight) == (bad is not None)
        if step < 3:  # saving must not be what clears them
            continue
        residuals = hook.state_dict()[f"rank{dist.get_rank()}"].values()
        assert any(x.any() for x in residuals) == (bad is None)


def _after_an_overflow():
    exact, model = network(), network()
    compress_gradients(model)
    for step, size in enumerate([1, 1, 1e4, 1]):
        for each in (exact, model):
            each.zero_grad()
            spoil = each.module[0].weight.register_hook(
                lambda g, size=size: g * math.inf if size > 1 else g
            )
            with spoil:
                (loss_of(each, step) * size).backward()
    assert error(gradient(model), gradient(exact)) < 0.06


def test_a_skipped_steps_other_buckets_leave_no_trace():
    ranks.run(2, _after_an_overflow)


def _muon():
    module = network().module
    with pytest.warns(UserWarning, match="gives Muon's lr to the groups for AdamW"):
        ZeroRedundancyOptimizer(lowbit.param_groups(module), lowbit.Muon, lr=0.02)
    models, ends = (network(), network()), []
    for model, wrapped in zip(models, (True, False), strict=True):
        groups = lowbit.param_groups(model, adamw={"lr": 1e-3})
        make = (
            functools.partial(ZeroRedundancyOptimizer, optimizer_class=lowbit.Muon)
            if wrapped
            else lowbit.Muon
        )
        train(model, make(groups, lr=0.02, bits=32), range(2))
        ends.append(model.state_dict())
    assert_identical(*ends)


def test_zero_redundancy_runs_muon_and_warns_where_it_would_share_its_lr():
    ranks.run(2, _muon)


def test_one_ranks_overflow_reaches_every_grad_scaler_and_no_residual():
    ranks.run(2, _overflow)


def _resume(folder):
    def start():
        model = network()
        return model, lowbit.AdamW(model.parameters()), compress_gradients(model)

    first = start()
    train(*first[:2], range(3))
    saved = through_file([x.state_dict() for x in first])
    dcp.save(first[2].state_dict(), checkpoint_id=folder)
    train(*first[:2], range(3, 6))
    for source in ("file", "distributed checkpoint", None):
        model, optimizer, hook = start()
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        if source == "file":
            hook.load_state_dict(saved[2])
        elif source:
            dcp.load({**hook.state_dict()}, checkpoint_id=folder)
        train(model, optimizer, range(3, 6))
        assert torch.equal(model.module[0].weight, first[0].module[0].weight) == bool(source)

    own, before = f"rank{dist.get_rank()}", copy.deepcopy(hook.state_dict())
    for change, message in [
        ({"world_size": 2}, "of 2 ranks"),
        ({own: None}, "every rank must save"),
        ({own: {}}, "only one of the model and the checkpoint"),
        ({own: saved[2][own] | {"4.bias": torch.zeros(2)}}, "'4.bias' is not 1 finite"),
        ({"lowbit_format": 99}, "newer lowbit"),
    ]:
        with pytest.raises(ValueError, match=message):
            hook.load_state_dict(saved[2] | change)
        assert_identical(hook.state_dict(), before)


def test_with_its_residuals_a_compressed_run_resumes_to_the_bit(tmp_path):
    ranks.run(3, _resume, tmp_path)


def _python_reducer():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = network()
    with pytest.raises(ValueError, match='optimize_ddp = "python_reducer"'):
        compress_gradients(model)
    loss_of(model, 0).backward()  # the refusal has left no hook behind
    loss_of(plain := network(), 0).backward()
    torch.testing.assert_close(gradient(model), gradient(plain))


def test_compression_refuses_the_python_reducer_and_leaves_ddp_working():
    ranks.run(2, _python_reducer)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.idle = nn.Embedding(10, 4, sparse=True), nn.Linear(3, 3)
        self.conv = nn.Conv2d(4, 40, 3).to(memory_format=torch.channels_last)
        has_complex = torch.__version__ >= "2.11"  # an old gloo cannot send DDP's first weights
        dtype = torch.complex64 if has_complex else torch.float32
        self.gain = nn.Parameter(torch.randn(300, dtype=dtype))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, x):
        rows = self.table(torch.tensor([dist.get_rank()]))
        return self.conv(x).square().sum() + rows.sum() + (self.gain.abs() * x.std()).sum()


def _odd_parameters():
    exact = Odd()
    found = copy.deepcopy(exact)
    wrapped = [DistributedDataParallel(m, find_unused_parameters=True) for m in (exact, found)]
    compress_gradients(wrapped[1])
    for step in range(2):
        torch.manual_seed(step * 2 + dist.get_rank())
        x = torch.randn(2, 4, 5, 5)
        for model in wrapped:
            model.zero_grad()
            model(x).backward()
        for a, b in zip(found.parameters(), exact.parameters(), strict=True):
            assert (
                a.grad is None
                if b.grad is None
                else error(a.grad.to_dense(), b.grad.to_dense()) < 0.06
            )
    with pytest.raises(TypeError, match="takes a DistributedDataParallel, not a Odd"):
        compress_gradients(found)


def test_sparse_unused_frozen_complex_and_channels_last_parameters():
    ranks.run(2, _odd_parameters)

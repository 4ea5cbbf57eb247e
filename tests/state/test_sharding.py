"""FSDP2, DTensor and tensor parallelism. Each `_function` runs on every rank."""

import copy
from unittest import mock

import pytest
import ranks
import torch
from sharded import SHAPES, Tensors, assert_same_run, mesh_of, spread, step_alike, under_fsdp, whole
from table import (
    ELEMENTWISE,
    OPTIMIZERS,
    Setup,
    assert_identical,
    error,
    params_of,
    twins,
    weights,
)
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowbit
from lowbit.gradients.gradient_tensor import holder_of
from lowbit.memory import state_bytes

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]

MATRICES = [shape for shape in SHAPES if len(shape) == 2]


def _every_width(name):
    for form in ("auto8", "auto4", "auto16", "fp32"):
        setup = Setup(name, form, "cpu")
        model = Tensors(SHAPES if setup.row.takes_any_shape else MATRICES)
        start = copy.deepcopy(model)
        sharded, single = setup.ours(under_fsdp(model).parameters()), setup.ours(model.parameters())
        step_alike(sharded, single)
        if name in ELEMENTWISE:
            assert_same_run(sharded, single)
        for found, truth, first in zip(
            whole(params_of(sharded)), params_of(single), start.parameters(), strict=True
        ):
            assert error(found, truth, first.detach()) < 1e-5
        shared = 0
        if setup.row.coupled_by == "means":  # every rank holds all of those
            values = [x for state in sharded.state.values() for x in state.values()]
            shared = sum(x.nbytes for x in values if type(x) is torch.Tensor)
        assert state_bytes(sharded) - shared < 0.55 * (state_bytes(single) - shared)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fsdp_equals_one_process_at_every_width(name):
    ranks.run(3, _every_width, name)


def _half_precision():
    for options in ({}, {"master_bits": 24}, {"scheme": "dynamic"}, {"backend": "torch"}):
        model = Tensors(dtype=torch.bfloat16)
        sharded, single = (
            lowbit.AdamW(m.parameters(), **options) for m in (under_fsdp(model), model)
        )
        step_alike(sharded, single)
        assert_same_run(sharded, single)
        if "master_bits" in options:
            for ours, theirs in zip(params_of(sharded), params_of(single), strict=True):
                assert_identical(whole(sharded.master_weight(ours)), single.master_weight(theirs))
                values = torch.randn(ours.shape)
                for given in (values, spread(values, ours.device_mesh, ours.placements)):
                    sharded.set_master_weight(ours, given)
                    single.set_master_weight(theirs, values)
                    assert_same_run(sharded, single)


def test_half_precision_and_master_weights():
    ranks.run(3, _half_precision)


def _placements(backend):
    mesh = mesh_of(2, 2)
    cases = [
        ((33, 512), [Replicate(), Shard(0)]),
        ((33, 512), [Shard(0), Shard(1)]),
        ((9, 1024), [Shard(1), Shard(1)]),
        ((3, 11, 130), [Shard(0), Shard(1)]),
        ((2, 6, 512), [Shard(1), Shard(2)]),
        ((4, 256, 3, 3), [Replicate(), Shard(1)]),
        ((70000,), [Replicate(), Replicate()]),
    ]
    # Unquantized state can be cut anywhere.
    anywhere = [((6, 301), [Shard(1), Shard(0)]), ((4, 5, 3, 3), [Shard(2), Shard(3)])]
    for options, chosen in (({}, cases), ({"bits": 4}, cases), ({"bits": 32}, anywhere)):
        params = weights(*(shape for shape, _ in chosen), dtype=torch.bfloat16)
        parts = [
            nn.Parameter(spread(p, mesh, how)) for p, (_, how) in zip(params, chosen, strict=True)
        ]
        sharded, single = (lowbit.AdamW(x, backend=backend, **options) for x in (parts, params))
        step_alike(sharded, single, steps=2)
        assert_same_run(sharded, single)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_any_placement_draws_the_noise_of_one_process(backend):
    ranks.run(4, _placements, backend)


def _global_norms():
    mesh = mesh_of(2, 2)
    placements = [[Replicate(), Shard(0)], [Shard(0), Shard(1)], [Replicate(), Replicate()], None]
    for name in ("adamw", "sgd", "lamb", "lars", *["muon"] * hasattr(torch.optim, "Muon")):
        setup, params = Setup(name, "fp32", "cpu"), weights(*[(9, 256)] * 4)
        start, truth = twins(params), setup.torchs(params)
        parts = [
            nn.Parameter(spread(p, mesh, how)) if how else p
            for p, how in zip(twins(params), placements, strict=True)
        ]
        sharded, norms = setup.ours(parts, max_grad_norm=2.0), []
        truth.register_step_pre_hook(
            lambda *_, params=params, norms=norms: norms.append(
                nn.utils.clip_grad_norm_(params, 2.0)
            )
        )
        step_alike(sharded, truth)
        assert sharded.grad_norm.item() == pytest.approx(norms[-1].item(), rel=1e-6)
        for found, expected, first in zip(whole(parts), params, start, strict=True):
            assert error(found, expected, first.detach()) < (0.02 if name == "muon" else 1e-5)


def test_norms_and_muons_matrix_are_global_and_count_a_replica_once():
    ranks.run(4, _global_norms)


def _ranks_that_differ():
    """One rank holds no row of the first tensor, and each has an expert of its own."""
    mesh, rank = mesh_of(), torch.distributed.get_rank()
    for name in ("adamw", "lamb"):
        setup = Setup(name, "fp32", "cpu")
        params = weights((1, 128), (6, 128), (4, 128), (2, 128), dtype=torch.float64)
        params[1].data *= 50
        parts = [nn.Parameter(spread(p, mesh, [Shard(0)])) for p in params]
        experts, limit = weights((3, 128), (3, 128)), 1.0 if name == "adamw" else None
        sharded = setup.ours([experts[0], *parts, experts[1]], max_grad_norm=limit)
        single = setup.ours(params, max_grad_norm=limit)
        for step in range(12):
            for param, part in zip(params, parts, strict=True):
                param.grad = torch.randn_like(param)
                part.grad = spread(param.grad, mesh, [Shard(0)])
            experts[rank].grad = torch.zeros(3, 128) if rank or step % 2 else None
            sharded.step(), single.step()
            if limit:
                norms = [torch.empty((), dtype=torch.float64) for _ in range(2)]
                torch.distributed.all_gather(norms, sharded.grad_norm)
                assert_identical(*norms)
        torch.testing.assert_close(whole(parts), params)

    first = nn.Parameter(spread(torch.randn(1, 128), mesh, [Shard(0)]))
    tied = [first, nn.Parameter(first.data), nn.Parameter(spread(params[1], mesh, [Shard(0)]))]
    optimizers = lowbit.LAMB(tied), lowbit.LAMB([*weights((1, 128), (1, 128)), params[1]])
    step_alike(*optimizers)
    torch.testing.assert_close(whole(tied[2]), params[1])


def test_sums_over_shards_are_right_where_ranks_have_other_batches_gradients_or_ties():
    ranks.run(2, _ranks_that_differ)


def _mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 33))


def _real_training(kind):
    model, twin = _mlp(), _mlp()
    mesh = mesh_of(2, 2, names=("outer", "inner"))
    if kind == "tensor parallel":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    extra = {
        "hybrid": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        "cpu offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    }.get(kind, {})
    fully_shard(model, mesh=mesh["outer"] if kind == "tensor parallel" else mesh, **extra)
    sharded, single = (lowbit.AdamW(m.parameters()) for m in (model, twin))
    inputs, losses = torch.randn(2, 16, 256)[mesh["outer"].get_local_rank()], []
    for _ in range(4):
        loss = model(inputs).float().square().mean()
        loss.backward()
        for param, plain in zip(model.parameters(), twin.parameters(), strict=True):
            plain.grad = param.grad.full_tensor()
        sharded.step(), single.step(), sharded.zero_grad()
        losses.append(loss.item())
    assert_same_run(sharded, single)
    assert losses[-1] < losses[0]
    assert state_bytes(sharded) < 1.1 * sum(p.numel() for p in twin.parameters())


@pytest.mark.parametrize("kind", ["hybrid", "tensor parallel", "cpu offload"])
def test_real_training_equals_one_process_on_its_gradients(kind):
    ranks.run(4, _real_training, kind)


def _modes():
    def trained(mode):
        model = fully_shard(_mlp(), mesh=mesh_of())
        optimizer = lowbit.AdamW(model.parameters())
        handle = mode and mode(optimizer)
        for _ in range(3):
            model(torch.randn(2, 4, 256)[torch.distributed.get_rank()]).square().mean().backward()
            assert all(bool(holder_of(x.grad)) == bool(handle) for x in params_of(optimizer))
            optimizer.step(), optimizer.zero_grad()
        return whole(params_of(optimizer))

    plain = trained(None)
    assert_identical(trained(lowbit.step_in_backward), plain)
    for found, truth, start in zip(
        trained(lowbit.quantize_gradients), plain, _mlp().parameters(), strict=True
    ):
        assert error(found, truth, start.detach()) < 0.1


def test_the_gradient_modes_work_under_fsdp():
    ranks.run(2, _modes)


def _reduced_by_a_later_hook():
    from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce

    for mode in (lowbit.step_in_backward, lowbit.quantize_gradients):
        layer = nn.Linear(4, 1, bias=False)
        nn.init.zeros_(layer.weight)
        ReplicatedWithGradAllReduce().install_forward(layer, mesh_of())
        mode(optimizer := lowbit.SGD(layer.parameters(), lr=1.0))
        layer(torch.full((4,), torch.distributed.get_rank() + 1.0)).backward()
        optimizer.step()
        assert layer.weight.tolist() == [[-3.0] * 4]


def test_a_gradient_mode_takes_the_gradient_that_transformers_has_reduced():
    pytest.importorskip("transformers", minversion="5.27")  # 5.20 hooks the module, too early
    ranks.run(2, _reduced_by_a_later_hook)


def _gradient_in_flight(mode):
    """Emulates FSDP2's CPU offload on a GPU before torch 2.13, which calls hooks too early."""
    mesh = mesh_of()
    param = nn.Parameter(spread(torch.zeros(4), mesh, [Shard(0)]))
    optimizer = lowbit.SGD([param], lr=1.0)
    mode(optimizer)
    param.grad = spread(torch.full((4,), torch.nan), mesh, [Shard(0)])
    host_buffer = param.grad._local_tensor
    stream = mock.Mock(synchronize=lambda: host_buffer.fill_(1))
    with (
        mock.patch.object(type(mesh), "device_type", "cuda", create=True),
        mock.patch.dict(vars(mesh), device_type="cuda"),  # an old torch keeps it here
        mock.patch.object(torch.cuda, "current_stream", return_value=stream),
    ):
        for hook in param._post_accumulate_grad_hooks.values():
            hook(param)
    optimizer.step()
    assert whole(param).tolist() == [-1.0] * 4


@pytest.mark.parametrize("mode", [lowbit.step_in_backward, lowbit.quantize_gradients])
def test_a_gradient_mode_waits_for_an_offloaded_gradient(mode):
    ranks.run(2, _gradient_in_flight, mode)


def _details():
    mesh = mesh_of()
    # A gradient that is still a partial sum, as sequence parallelism leaves it.
    param = nn.Parameter(spread(torch.zeros(4), mesh, [Replicate()]))
    param.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    optimizer, stale = lowbit.SGD([param], lr=1.0), param.square().sum()
    local_version = param._local_tensor._version
    optimizer.step()
    assert param.to_local().tolist() == [-2.0] * 4
    assert param._local_tensor._version > local_version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    for shape, dim, remedy in [((64, 192), 1, "block_size=32"), ((64, 200), 1, "bits=32")]:
        fine, split = (nn.Parameter(spread(torch.zeros(shape), mesh, [Shard(d)])) for d in (0, dim))
        optimizer = lowbit.AdamW([fine, split])
        with pytest.raises(RuntimeError, match=f"parameter 1 of group 0.*split a block.*{remedy}"):
            step_alike(optimizer)
        assert not fine.to_local().any()
        optimizer.param_groups[0][remedy.split("=")[0]] = 32
        step_alike(optimizer)
        assert split.to_local().all()

    model = nn.Sequential(lowbit.nn.StableEmbedding(100, 128), nn.Linear(128, 128))
    model = fully_shard(model, mesh=mesh)
    for params in (lowbit.param_groups(model), model.parameters()):
        step_alike(optimizer := lowbit.AdamW(params))
        assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.float32
        assert "exp_avg" not in optimizer.state[model[1].weight]


def test_partial_gradients_versions_split_blocks_and_stable_embeddings():
    ranks.run(2, _details)


def _fsdp1(use_orig_params):
    model = nn.Linear(128, 128)
    early = lowbit.AdamW(model.parameters())
    wrapped = FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(ValueError, match="use FSDP2"):
        lowbit.AdamW(wrapped.parameters())
    if use_orig_params:  # otherwise it has lost its parameters, as torch's would have
        with pytest.raises(RuntimeError, match="use FSDP2"):
            step_alike(early)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_pointed_to_fsdp2(use_orig_params):
    ranks.run(2, _fsdp1, use_orig_params)

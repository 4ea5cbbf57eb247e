"""8-bit weights under FSDP2, beside the same model in one process."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from int8 import Network, fit, grid_steps, plain_copy, quantized, tokens
from sharded import mesh_of, step_alike, whole
from table import assert_identical
from torch import nn
from torch.distributed.checkpoint import state_dict as dicts
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit.state.int8.tensor import int8_part, is_int8

pytestmark = [
    pytest.mark.slow,
    ranks.on_the_cpu,
    pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions are refused"),
]
FULL = dicts.StateDictOptions(full_state_dict=True)


class Shapes(nn.Module):
    """On 3 ranks: uneven with a short last block, empty on one rank, even, and a stack."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*x) for x in [(300, 37), (4096, 2), (128, 48)])
        self.experts = nn.Parameter(torch.randn(4, 20, 160) * 0.02)
        lowbit.quantize_weights(self.to(dtype), experts=True)

    def forward(self):
        outputs = [x(torch.ones(2, x.in_features, dtype=x.weight.dtype)) for x in self.layers]
        return [*outputs, self.experts.clone()]


def shard(model, mesh=None, **options):
    mesh = mesh or mesh_of()
    if isinstance(model, Network):
        fully_shard(model.block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def pair(model, **options):
    return shard(copy.deepcopy(model), **options), model


def adamws(models, **options):
    return [lowbit.AdamW(model.parameters(), lr=1e-3, **options) for model in models]


def count_int8(model):
    return sum(map(is_int8, model.parameters()))


def assert_same_outputs(sharded, single):
    with torch.no_grad():
        assert_identical(sharded(), single())
    sharded.reshard()


def _given_gradients(mesh=None):
    for dtype in (torch.float32, torch.bfloat16):
        models = pair(Shapes(dtype), mesh=mesh)
        assert count_int8(models[0]) == 4
        assert_same_outputs(*models)
        step_alike(*(optimizers := adamws(models)))
        _assert_same_run(*optimizers)
        assert_same_outputs(*models)


def _assert_same_run(sharded, single):
    floats = [plain.detach().clone() for plain in single.param_groups[0]["params"]]
    assert_identical([x.detach().clone() for x in whole(sharded.param_groups[0]["params"])], floats)
    assert_identical(whole(sharded.state_dict()["state"]), single.state_dict()["state"])


def _training(mesh=None, sharding=None, **options):
    """Every rank has the same batch, so only the average of equal gradients rounds otherwise."""
    sharded, single = models = pair(quantized(Network()), mesh=mesh, **sharding or {})
    start = plain_copy(single)
    for model, optimizer in zip(models, adamws(models, **options), strict=True):
        fit(model, optimizer, range(4))
    assert sharded.head.weight is sharded.table.weight
    assert count_int8(sharded) == 3
    for name, values in whole(sharded.state_dict()).items():
        if is_int8(weight := single.get_parameter(name)):
            assert grid_steps(weight, values) < 0.1
            assert grid_steps(weight, start.get_parameter(name)) > 0.5


def _frozen_checkpointed_and_in_bf16():
    single = quantized(Network())
    single.block[0].requires_grad_(False)
    sharded = shard(copy.deepcopy(single), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    forward = sharded.block.forward
    sharded.block.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    losses = [model(tokens()) for model in (sharded, single.bfloat16())]
    assert_identical(*losses)
    torch.autograd.backward(losses)
    assert sharded.block[0].weight.grad is None
    assert is_int8(sharded.block[0].weight)
    grad = sharded.block[2].weight.grad.full_tensor()
    assert grad.dtype == torch.float32
    torch.testing.assert_close(grad.bfloat16(), single.block[2].weight.grad)


def _traffic():
    layers = nn.Sequential(nn.Linear(512, 511, bias=False), nn.Linear(511, 384, bias=False))
    model, sizes = shard(quantized(layers)), []
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    def measured(self, output_tensor, *args, **kwargs):
        sizes.append(output_tensor.nbytes)
        return gather(self, output_tensor, *args, **kwargs)

    gather = DefaultAllGather.__call__
    with mock.patch.object(DefaultAllGather, "__call__", measured):
        model(torch.ones(1, 512))
    assert len(sizes) == 1
    assert 1 < sizes[0] / sum(x.numel() for x in model.parameters()) <= 1.05


def _moving_and_writing():
    sharded, single = pair(Shapes())
    assert count_int8(sharded.bfloat16()) == 4
    assert_same_outputs(sharded, single.bfloat16())
    with torch.device("meta"):
        empty = shard(Shapes(torch.bfloat16), mesh=sharded.experts.device_mesh)
    whole_bytes = {k: x for k, x in single.state_dict().items() if x.dtype == torch.uint8}
    empty.to_empty(device="cpu").load_state_dict(sharded.state_dict() | whole_bytes)
    assert_same_outputs(empty, single)
    empty.load_state_dict(sharded.state_dict(), assign=True)
    assert count_int8(empty) == 4
    assert_same_outputs(empty, single)
    for layer in empty.layers:
        nn.init.constant_(layer.weight, 0.5)
        assert (layer.weight.full_tensor() - 0.5).abs().max() < 0.01
    with pytest.warns(UserWarning, match="only through load_state_dict"):
        sharded.state_dict()["layers.0.weight"].to_local().zero_()


def _what_knows_8_bits():
    sharded = shard(quantized(Network()))
    weight = sharded.table.weight
    [optimizer] = adamws([sharded])
    assert_identical(optimizer.master_weight(weight).full_tensor(), weight.full_tensor())
    with pytest.raises(ValueError, match="no master weight"):
        optimizer.set_master_weight(weight, torch.zeros(weight.shape))
    with pytest.raises(ValueError, match="cannot be dequantized in place"):
        lowbit.dequantize_weights(sharded)
    with pytest.raises((ValueError, RuntimeError), match="8-bit"):
        fit(sharded, lowbit.AdamWScheduleFree(sharded.parameters()), [0])
    assert len(lowbit.quantize_weights(sharded).quantized) == 3
    assert not is_int8(sharded.state_dict()["table.weight"])
    assert int8_part(weight).packed.nbytes < 1.1 * int8_part(weight).numel()


def _refusals():
    model = shard(quantized(nn.Linear(192, 96)))
    model.unshard()
    gathered = model.weight
    model(torch.ones(1, 192))
    model.reshard()
    for use in (torch.clone, lambda x: x @ torch.ones(192), lambda x: x @ torch.ones(192, 9)):
        with pytest.raises(RuntimeError, match=r"freed|storage"):
            use(gathered)
    model = quantized(nn.Linear(192, 96))
    with pytest.raises(RuntimeError, match=r"8-bit weight Linear\.weight on dimension 1"):
        shard(model, shard_placement_fn=lambda x: Shard(x.dim() - 1))
    assert not model.weight.is_meta
    with pytest.raises(ValueError, match="sharded already"):
        lowbit.quantize_weights(shard(Network()))
    model = quantized(Network())
    fully_shard(model.head, mesh=mesh_of())
    with pytest.raises(ValueError, match="shared"):
        shard(model)(tokens())


def _under_the_patch():
    with lowbit.patch(quantize_weights=True):
        model, average = Network(), Network().requires_grad_(False)
        single = quantized(copy.deepcopy(model))
        optimizer = torch.optim.AdamW(shard(model).parameters(), lr=1e-3)
        assert (count_int8(model), count_int8(shard(average))) == (3, 0)
        assert isinstance(optimizer, lowbit.AdamW)
        step_alike(optimizer, twin := torch.optim.AdamW(single.parameters(), lr=1e-3))
        _assert_same_run(optimizer, twin)


def _started(dtype):
    """The sharded and the single model and their optimizers, after the same three steps."""
    torch.manual_seed(0)
    models = pair(Shapes(dtype))
    step_alike(*(optimizers := adamws(models)))
    return models, optimizers


def _save(folder):
    (model, _), (optimizer, _) = _started(torch.bfloat16)
    weights, state = dicts.get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=folder / "sharded")
    full = dicts.get_state_dict(model, optimizer, options=FULL)
    if dist.get_rank() == 0:
        torch.save(full, folder / "full.pt")


def _resume(folder):
    for is_full in (False, True):
        (_, single), (_, twin) = _started(torch.bfloat16)
        [optimizer] = adamws([model := shard(Shapes(torch.bfloat16))])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if is_full:
                weights, state = torch.load(folder / "full.pt")
                assert_identical(weights, dict(plain_copy(single).state_dict()))
            else:
                weights, state = dicts.get_state_dict(model, optimizer)
                dcp.load({"weights": weights, "state": state}, checkpoint_id=folder / "sharded")
            loaded = {"model_state_dict": weights, "optim_state_dict": state}
            dicts.set_state_dict(model, optimizer, **loaded, options=FULL if is_full else None)
            del weights, loaded
            gc.collect()
        assert not [x for x in caught if "load_state_dict" in str(x.message)]
        step_alike(optimizer, twin)
        _assert_same_run(optimizer, twin)


def _on_three(folder):
    _given_gradients()
    _training()
    _training(factored=True, gradients="quantized")
    _training(sharding={"offload_policy": CPUOffloadPolicy(False)}, gradients="backward")
    _traffic()
    _moving_and_writing()
    _what_knows_8_bits()
    _refusals()
    _under_the_patch()
    _save(folder)


def _on_four(folder):
    hybrid = mesh_of(2, 2, names=("replicate", "shard"))
    _given_gradients(hybrid)
    _training(hybrid)
    _frozen_checkpointed_and_in_bf16()
    with pytest.raises(RuntimeError, match="number for reshard_after_forward"):
        shard(quantized(Network()), reshard_after_forward=2)
    _resume(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three ranks make their checks, and save into it."""
    ranks.run(3, _on_three, path := tmp_path_factory.mktemp("saved"))
    return path


def test_three_ranks_equal_one_process_and_resume_on_one(folder):
    ranks.run(1, _resume, folder)


def test_hybrid_sharding_equals_one_process_and_four_ranks_resume(folder):
    ranks.run(4, _on_four, folder)

"""A lone `_StridedShard`, which tensor parallelism uses for packed weights.

Each `_function` runs on every rank.
"""

import copy
import math
import random

import pytest
import ranks
import torch
from sharded import assert_same_run, mesh_of, spread, step_alike, whole
from table import assert_identical, error, is_quantized, params_of, twins, weights
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import lowbit
from lowbit.sharding import shard

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]


def packed(dim, sections=2):
    return _StridedShard(dim, split_factor=sections)


#: Shapes and placements whose shards split no block on two ranks.
WHOLE_BLOCKS = [
    ((12, 512), packed(0)),
    ((17, 300), packed(0, 3)),  # uneven
    ((3, 12, 256), packed(1)),  # experts
    ((9, 1024), packed(1)),
    ((2, 5, 768), packed(2, 3)),
    ((4, 512, 3, 3), packed(1)),
]
SPLIT_BLOCKS = [((16, 400), packed(1)), ((16, 301), packed(1)), ((11,), packed(0))]


def torch_can_cut(shape, how, parts=2):
    """An old torch makes only equal pieces."""
    return torch.__version__ >= "2.11" or shape[how.dim] % (how.split_factor * parts) == 0


def sharded_twins(cases, dtype=torch.float32):
    cases = [case for case in cases if torch_can_cut(*case)]
    params, mesh = weights(*(shape for shape, _ in cases), dtype=dtype), mesh_of()
    parts = [spread(p, mesh, [how]) for p, (_, how) in zip(params, cases, strict=True)]
    return [nn.Parameter(part) for part in parts], params


def test_runs_give_each_element_its_index_in_the_whole_as_torch_cuts_it():
    draw = random.Random(0)
    for _ in range(500):
        shape = [draw.choice([1, 5, 12, 24]) for _ in range(draw.randrange(3))]
        shape.append(draw.choice([7, 24, 144]))
        indices = part = torch.arange(math.prod(shape)).view(shape)
        cuts = []
        for _ in range(draw.randint(1, 3)):
            dim, parts, sections = draw.randrange(len(shape)), *draw.choices([1, 2, 3], k=2)
            if not torch_can_cut(part.shape, packed(dim, sections), parts):
                parts = sections = 1
            cuts.append(shard.Cut(dim, parts, draw.randrange(parts), sections))
            pieces, _ = packed(dim, sections)._split_tensor(part, parts, with_padding=False)
            part = pieces[cuts[-1].position]
        ours, numbered = shard.Shard(tuple(shape), tuple(cuts)), torch.full(part.shape, -1)
        for where, layout, first, gap in ours.runs():
            starts = first + torch.arange(layout.rows) * (layout.row_length + gap)
            target = shard.view_for_run(numbered, where, layout)
            target.copy_((starts[:, None] + torch.arange(layout.row_length)).view(target.shape))
        assert torch.equal(numbered, part), ours
        assert torch.equal(ours.select(indices), part), ours


def _equals_one_process(backend):
    for options in ({}, {"bits": 4}, {"bits": 16, "master_bits": 32}, {"bits": 32}):
        cases = WHOLE_BLOCKS + (SPLIT_BLOCKS if options.get("bits") == 32 else [])
        parts, params = sharded_twins(cases, torch.bfloat16)
        sharded, single = (lowbit.AdamW(x, backend=backend, **options) for x in (parts, params))
        step_alike(sharded, single, steps=2)
        assert_same_run(sharded, single)
        assert all(is_quantized(sharded, p) for p in parts) == (options.get("bits") != 32)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_packed_shards_step_as_one_process_to_the_bit(backend):
    ranks.run(2, _equals_one_process, backend)


def _strided_gradients_and_other_dtypes():
    for dtype, options in [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"bits": 32, "master_bits": 32}),
        *[(torch.complex64, {})] * (torch.__version__ >= "2.11"),  # an old gloo cannot gather it
    ]:
        cases = WHOLE_BLOCKS + (SPLIT_BLOCKS if "bits" in options else [])
        parts, params = sharded_twins(cases, dtype)
        sharded, single = (lowbit.AdamW(x, **options) for x in (parts, params))

        def transpose_in_memory(optimizer, *_):
            for param in params_of(optimizer):
                values = param.grad._local_tensor
                param.grad._local_tensor = values.transpose(0, -1).contiguous().transpose(0, -1)

        sharded.register_step_pre_hook(transpose_in_memory)
        step_alike(sharded, single, steps=2)
        assert_same_run(sharded, single)


def test_packed_shards_take_strided_gradients_residuals_and_complex_weights():
    ranks.run(2, _strided_gradients_and_other_dtypes)


def _on_two_mesh_dimensions():
    mesh = mesh_of(2, 2)
    for shape, placements in [
        ((16, 512), [Replicate(), packed(0)]),
        ((16, 512), [Shard(0), packed(1)]),
        ((4, 12, 256), [Shard(0), packed(1)]),
        ((24, 256), [Shard(0), packed(0, 3)]),
    ]:
        [param] = weights(shape, dtype=torch.bfloat16)
        part = nn.Parameter(spread(param, mesh, placements))
        sharded, single = lowbit.AdamW([part]), lowbit.AdamW([param])
        step_alike(sharded, single, steps=2)
        assert_same_run(sharded, single)


def test_packed_shards_combine_with_other_placements():
    ranks.run(4, _on_two_mesh_dimensions)


def _rules_with_two_passes():
    for kind in (lowbit.LAMB, lowbit.Muon):
        parts, params = sharded_twins([((12, 512), packed(0)), ((9, 1024), packed(1))])
        start = twins(params)
        step_alike(*(kind(x, max_grad_norm=1.0) for x in (parts, params)))
        assert max(map(error, whole(parts), params, start)) < 1e-5


def test_lamb_muon_and_clipping_see_a_packed_weight_whole():
    ranks.run(2, _rules_with_two_passes)


def _one_byte_gradients():
    for cases, bits in ((WHOLE_BLOCKS, 8), (SPLIT_BLOCKS, 32)):
        parts, params = sharded_twins(cases)
        sharded, single = (lowbit.AdamW(x, bits=bits) for x in (parts, params))
        lowbit.quantize_gradients(sharded)
        if bits == 8:  # where a block would cross from one section to the next, the sum is fp32
            lowbit.quantize_gradients(single)
        step_alike(sharded, single)
        assert_same_run(sharded, single)


def test_one_byte_gradients_work_on_packed_shards():
    ranks.run(2, _one_byte_gradients)


def _remedies():
    # A plain shard of the first would hold whole blocks.
    for length, option, value in [(256, "block_size", 64), (400, "bits", 32)]:
        parts, params = sharded_twins([((32, length), packed(1))])
        start, sharded = twins(params), lowbit.AdamW(parts)
        with pytest.raises(RuntimeError, match=f"split a block.*{option}={value}"):
            step_alike(sharded)
        assert_identical(whole(parts), start)
        sharded.param_groups[0][option] = value
        step_alike(sharded, single := lowbit.AdamW(params, **{option: value}))
        assert_same_run(sharded, single)


def test_a_packed_shard_that_splits_a_block_names_a_remedy_that_works():
    ranks.run(2, _remedies)


def _resume_from_state_dicts():
    parts, params = sharded_twins(WHOLE_BLOCKS, torch.bfloat16)
    sharded, single = (lowbit.AdamW(x, master_bits=32) for x in (parts, params))
    step_alike(sharded, single)
    for source in (sharded, single):  # DTensors, and whole tensors
        resumed = lowbit.AdamW(parts)
        resumed.load_state_dict(copy.deepcopy(source.state_dict()))
        step_alike(resumed, single)
        assert_same_run(resumed, single)
    assert_identical(whole(resumed.dense_state_dict()), single.dense_state_dict())


def test_packed_shards_resume_from_their_own_and_from_whole_state():
    ranks.run(2, _resume_from_state_dicts)


def _through_transformers(folder, saving):
    from transformers.distributed import checkpoint

    parts, params = sharded_twins([((16, 512), packed(0)), ((9, 1024), packed(1))])
    model, single = nn.ParameterList(parts), lowbit.AdamW(params)
    sharded = lowbit.AdamW(model.parameters())
    step_alike(single, *[sharded] * saving)
    if saving:
        checkpoint.save_optimizer_distributed(model, sharded, folder)
        return
    checkpoint.load_optimizer_distributed(model, sharded, folder)
    for part, param in zip(parts, params, strict=True):
        part.detach().copy_(spread(param, part.device_mesh, part.placements))
    step_alike(sharded, single)
    assert_same_run(sharded, single)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="transformers needs torch 2.8 for this")
def test_packed_shards_resume_on_another_world_size_from_transformers_checkpoint(tmp_path):
    pytest.importorskip("transformers.distributed.checkpoint")
    ranks.run(2, _through_transformers, tmp_path, True)
    ranks.run(4, _through_transformers, tmp_path, False)

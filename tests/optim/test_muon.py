"""Muon on real models: which parameters it takes, stacks of experts, and sharded matrices."""

import copy
from functools import partial
from unittest import mock

import pytest
import ranks
import torch
from sharded import assert_same_run, mesh_of, spread, step_alike
from table import NATIVE, assert_identical, params_of, reference, snapshot, train, twins, weights
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR

import lowbit
from lowbit.optim import muon


def test_with_adamw_all_but_the_matrices_follow_torchs_adamw():
    ours = weights((16, 32), (32,), (4, 8, 3), (8,))
    matrix, vector, convolution, bias = theirs = twins(ours)
    groups = [{"params": ours[:3], "lr": 0.05}, {"params": ours[3:], "weight_decay": 0.0}]
    settings = {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.5}
    with pytest.warns(UserWarning, match="embeddings and output layers.*param_groups.*attach"):
        optimizer = lowbit.Muon(groups, adamw=settings, bits=32)
    optimizer = copy.deepcopy(optimizer)
    truths = (
        reference("Muon")([matrix], lr=0.05),
        torch.optim.AdamW([vector, convolution], **settings),
        torch.optim.AdamW([bias], **settings | {"weight_decay": 0.0}),
    )
    for _ in range(3):
        for a, b in zip(params_of(optimizer), theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for each in (optimizer, *truths):
            each.step()
    torch.testing.assert_close(params_of(optimizer)[1:], theirs[1:])
    torch.testing.assert_close(params_of(optimizer)[0], matrix, atol=1e-3, rtol=0)
    optimizer.add_param_group({"params": weights((5,))})
    assert optimizer.param_groups[-1]["betas"] == (0.8, 0.9)


@pytest.mark.filterwarnings("ignore:Muon takes every matrix|.*lr_scheduler.step")
def test_a_split_keeps_a_frozen_group_frozen_and_muons_rate_out_of_a_resumed_schedule():
    groups = [{"params": weights((4, 4), (4,)), "lr": lr, "initial_lr": lr} for lr in (0.02, 0.0)]
    optimizer = lowbit.Muon(groups, adamw={"lr": 3e-4})
    LambdaLR(optimizer, lambda step: 1.0, last_epoch=5)
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 3e-4, 0.0, 0.0]


@pytest.mark.parametrize(
    ("adamw", "message"), [({"momentum": 0.9}, "not 'momentum'"), ({"betas": 1}, "betas must be")]
)
def test_bad_settings_for_adamw_raise_even_where_no_parameter_gets_it(adamw, message):
    with pytest.raises(ValueError, match=message):
        lowbit.Muon(weights((4, 4)), adamw=adamw)


def muon_and_its_references(**options):
    model = nn.Linear(8, 8)
    matrix, bias = twins(model.parameters())
    settings = {"lr": 0.01, "betas": (0.6, 0.9)}
    ours = lowbit.Muon(lowbit.param_groups(model, adamw=settings), lr=0.01, bits=32, **options)
    truths = reference("Muon")([matrix], lr=0.01), torch.optim.AdamW([bias], **settings)
    truths[1].param_groups[0]["weight_decay"] = 0.0
    return ours, *truths


def assert_step_alike(ours, *truths):
    found, expected = params_of(ours), [x for truth in truths for x in params_of(truth)]
    grads = [torch.randn_like(param) for param in found]
    for optimizers, params in (([ours], found), (truths, expected)):
        torch.autograd.backward(params, [grad.clone() for grad in grads])
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(found[0], expected[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(found[1], expected[1])


@pytest.mark.parametrize("gradients", [None, "backward"])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(OneCycleLR, max_lr=0.02, total_steps=10),
        partial(CyclicLR, base_lr=0.001, max_lr=0.02, step_size_up=3),
        partial(OneCycleLR, max_lr=0.02, total_steps=10, cycle_momentum=False),
    ],
    ids=["OneCycleLR", "CyclicLR", "lr alone"],
)
def test_a_scheduler_cycles_beta1_of_the_groups_for_adamw_also_after_resuming(schedule, gradients):
    optimizers = muon_and_its_references(gradients=gradients)
    schedulers = list(map(schedule, optimizers))
    for step in range(8):
        assert_step_alike(*optimizers)
        for scheduler in schedulers:
            scheduler.step()
        if step == 3:
            optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))


def test_warming_up_the_momentum_of_every_group_leaves_beta1_alone():
    optimizers = muon_and_its_references()
    for momentum in (0.8, 0.85, 0.9):
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["momentum"] = momentum
        assert_step_alike(*optimizers)


def test_a_beta1_that_a_scheduler_overrules_gets_a_warning_whose_remedy_works():
    ours, _, adamw = optimizers = muon_and_its_references()
    for optimizer in optimizers:
        OneCycleLR(optimizer, 0.02, total_steps=10)
    assert_step_alike(*optimizers)
    ours.param_groups[1]["betas"] = (0.3, 0.9)
    with pytest.warns(UserWarning, match="group 1 has no effect.*delete its 'max_momentum'"):
        assert_step_alike(*optimizers)
    del ours.param_groups[1]["max_momentum"]
    adamw.param_groups[0]["betas"] = (0.3, 0.9)
    assert_step_alike(*optimizers)


def test_only_muon_moves_an_embeddings_adapters_to_a_group_of_their_own():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Embedding(9, 8), nn.Linear(8, 8, bias=False))
    model[0].extra_rows = nn.Parameter(torch.randn(2, 8))
    model[0].weight.requires_grad_(False)
    nn.utils.parametrizations.weight_norm(model[1])
    groups = partial(lowbit.param_groups, model, 0.2, adamw={"lr": 3e-4})
    [released_layout] = lowbit.AdamW(groups()).param_groups
    assert (type(released_layout["params"]), len(released_layout["params"])) == (list, 4)
    hidden, rows = lowbit.Muon(groups(), lr=0.02).param_groups
    assert (set(hidden["params"]), hidden["lr"]) == ({model[2].weight}, 0.02)
    assert rows.items() >= {"use_muon": False, "lr": 3e-4, "eps": 1e-8, "weight_decay": 0.2}.items()
    asked_for = lowbit.Muon(groups(overrides={"0.extra_rows": {"use_muon": True}})).param_groups[0]
    assert (set(asked_for["params"]), asked_for["use_muon"]) == ({model[0].extra_rows}, True)


@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16)], ids=str)
def test_a_stack_steps_as_its_matrices_would_alone(shape):
    [stack] = weights(shape)
    with pytest.raises(ValueError, match="A stack of matrices needs a group with use_muon=True"):
        lowbit.Muon([stack])
    alone = twins(stack)
    stacked = lowbit.Muon([{"params": [stack], "use_muon": True}], backend=NATIVE[0])
    separate = lowbit.Muon(alone, backend=NATIVE[0])
    for _ in range(3):
        stack.grad = torch.randn(shape) * torch.tensor([1e-2, 1, 1e2])[:, None, None]
        for param, grad in zip(alone, stack.grad, strict=True):
            param.grad = grad
        stacked.step(), separate.step()
    assert_identical(stack.detach(), torch.stack(alone).detach())


@pytest.mark.parametrize("family", ["Mixtral", "GptOss", "Qwen2Moe"])
def test_experts_get_muon_and_the_report_says_who_does(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    counts |= {"num_local_experts": 8, "num_experts": 8, "num_experts_per_tok": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **counts, shared_expert_intermediate_size=8
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    stacks = {param for param in model.parameters() if param.dim() == 3}
    with pytest.warns(UserWarning, match="are 3-D, and get AdamW.*experts=True"):
        report = lowbit.memory_report(model, lowbit.Muon)
    assert report.with_adamw > sum(param.numel() for param in stacks) > report.trainable / 2

    optimizer = lowbit.Muon(lowbit.param_groups(model, experts=True))
    [taken] = (set(group["params"]) for group in optimizer.param_groups if group["use_muon"])
    names = [name for name, param in model.named_parameters() if param in taken]
    assert stacks < taken
    assert not [x for x in names if x.endswith(("bias", "gate.weight", "router.weight"))]
    count = sum(param.numel() for param in taken)
    assert f"{count:,} with Muon" in repr(lowbit.memory_report(optimizer))
    train(optimizer, steps=1)
    resumed = lowbit.Muon(lowbit.param_groups(copy.deepcopy(model), experts=True))
    resumed.load_state_dict(optimizer.state_dict())
    assert_identical(snapshot(resumed), snapshot(optimizer))


def _each_matrix_on_one_rank():
    line, square = mesh_of(), mesh_of(2, 2)
    cases = [  # the shape, how it is cut, and how many matrices all ranks together then transform
        *[((rows, 256), line, [Shard(0)], 1) for rows in (37, 2, 64, 20, 300, 16)],
        ((20, 1024), line, [Shard(1)], 1),
        ((8, 20, 256), line, [Shard(0)], 8),
        ((3, 20, 256), line, [Shard(1)], 3),
        ((33, 256), square, [Replicate(), Shard(0)], 2),
        ((33, 256), square, [Shard(0), Shard(1)], 4),
    ]
    params = weights(*(case[0] for case in cases))
    parts = [nn.Parameter(spread(p, *case[1:3])) for p, case in zip(params, cases, strict=True)]
    sharded, single = (lowbit.Muon([{"params": x, "use_muon": True}]) for x in (parts, params))
    step_alike(sharded, single)
    assert_same_run(sharded, single)
    real = muon.MuonRule.transform
    with mock.patch.object(muon.MuonRule, "transform", autospec=True, side_effect=real) as spy:
        sharded.step()
    torch.distributed.all_reduce(calls := torch.tensor(spy.call_count))
    assert calls == sum(case[-1] for case in cases)


@ranks.on_the_cpu
def test_a_sharded_matrix_is_orthogonalised_on_one_rank_to_the_bits_of_one_process():
    ranks.run(4, _each_matrix_on_one_rank)

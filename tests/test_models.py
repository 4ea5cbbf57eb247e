"""StableEmbedding, param_groups, and whole models."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from table import (
    ANY_SHAPE,
    BASIC,
    DEVICE,
    NATIVE,
    assert_identical,
    is_quantized,
    over,
    snapshot,
    train,
)

import lowbit
from lowbit.cli.text import built_in_text
from lowbit.cli.transformer import Transformer, lr_factor, sample_windows
from lowbit.nn import StableEmbedding


def model():
    return torch.nn.Sequential(StableEmbedding(200, 64), torch.nn.Linear(64, 200))


def assigned(m):
    m.load_state_dict(model().state_dict(), assign=True)
    return m


def replaced(m):
    m[0].weight = torch.nn.Parameter(torch.randn(200, 64))
    return m


def swapped(m):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        m.half().load_state_dict(model().state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return m


def materialised(m):
    m = m.to("meta").to_empty(device=torch.get_default_device())
    m.load_state_dict(model().state_dict())
    return m


JOURNEYS = {
    "new": lambda m: m,
    "deepcopy": copy.deepcopy,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "to": lambda m: copy.deepcopy(m).to(torch.bfloat16),
    **{f.__name__: f for f in (assigned, replaced, swapped, materialised)},
}


@over(BASIC, formats=["auto8", "dynamic"])
@pytest.mark.parametrize("journey", JOURNEYS.values(), ids=JOURNEYS)
def test_stable_embedding_keeps_32_bit_state(setup, journey):
    net = journey(model())
    optimizer = setup.ours(net.parameters())
    train(optimizer, steps=1)
    assert not is_quantized(optimizer, net[0].weight)
    assert is_quantized(optimizer, net[1].weight)


@over(ANY_SHAPE, formats=["auto8"])
def test_a_copy_of_the_optimizer_alone_keeps_it_too(setup):
    optimizer = setup.ours(model().parameters())
    train(optimizer, steps=1)
    copied = copy.deepcopy(optimizer)
    train(optimizer, copied, steps=2)
    assert_identical(snapshot(copied), snapshot(optimizer))


def test_stable_embedding_is_xavier_then_layer_norm():
    layer, bound = StableEmbedding(500, 100, padding_idx=7), math.sqrt(6 / 600)
    assert 0.99 * bound < layer.weight.abs().max() <= bound
    assert not layer.weight[7].any()
    rows = torch.tensor([[1, 7], [499, 1]])
    torch.testing.assert_close(layer(rows), F.layer_norm(layer.weight[rows], (100,)))
    pretrained = StableEmbedding.from_pretrained(layer.weight.detach().bfloat16())
    assert pretrained(rows).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_stable_embedding_loads_bitsandbytes_weights(dtype):
    theirs = pytest.importorskip("bitsandbytes").nn.StableEmbedding(50, 32).to(dtype)
    theirs.norm.float()
    for param in theirs.parameters():
        param.data = torch.randn_like(param).to(dtype).to(param.dtype)
    ours = StableEmbedding(50, 32, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(torch.arange(50)), theirs(torch.arange(50)))


def test_param_groups():
    net = model().extend([torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100)])
    net.append(torch.nn.Linear(4, 4).requires_grad_(False))
    net[3].weight = net[2].weight
    names = {param: name for name, param in net.named_parameters()}

    def described(*args, **kwargs):
        optimizer = lowbit.AdamW(lowbit.param_groups(net, *args, **kwargs), weight_decay=0.5)
        return [
            ([names[param] for param in group["params"]], group["weight_decay"], group["bits"])
            for group in optimizer.param_groups
        ]

    undecayed = ["0.norm.weight", "0.norm.bias", "1.bias", "3.bias"]
    assert described(0.1, embedding_bits=16) == [
        (["1.weight"], 0.1, 8),
        (undecayed, 0.0, 8),
        (["2.weight"], 0.1, 16),
        (["0.weight"], 0.1, 32),
    ]
    assert [row[1:] for row in described()] == [(0.5, 8), (0.0, 8), (0.5, 8), (0.5, 32)]
    with pytest.raises(TypeError, match="model itself"):
        lowbit.param_groups(net.parameters())
    with pytest.raises(ValueError, match="bits must be"):
        lowbit.param_groups(net, embedding_bits=3)


def test_param_groups_give_muon_the_hidden_matrices():
    class Net(torch.nn.Sequential):
        def get_output_embeddings(self):  # as Hugging Face's models have
            return self[4]

    net = Net(*model(), torch.nn.Conv1d(8, 8, 3), torch.nn.Linear(8, 2), torch.nn.Linear(8, 9))
    groups = lowbit.param_groups(net, heads=[net[3]], adamw={"lr": 0.5, "weight_decay": 0.3})
    optimizer = lowbit.Muon(groups, lr=0.02)
    train(optimizer, steps=1)
    assert [p for p, state in optimizer.state.items() if state["slots"] == 1] == [net[1].weight]
    settings = [(g["name"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups]
    assert settings == [
        ("decay", 0.02, 0.1),
        ("other_decay", 0.5, 0.3),
        ("no_decay", 0.5, 0),
        ("stable_embedding", 0.5, 0.3),
    ]
    for saved in (optimizer.state_dict(), optimizer.dense_state_dict()):
        resumed = lowbit.Muon(lowbit.param_groups(net, heads=net[3]))
        resumed.load_state_dict(saved)
        assert [g["lr"] for g in resumed.param_groups] == [0.02, 0.5, 0.5, 0.5]
        assert resumed.state[net[3].weight]["step"] == 1
    with pytest.raises(ValueError, match=r"real matrices, not .* \(64,\).*use_muon=False"):
        lowbit.Muon(net.parameters())
    with pytest.raises(ValueError, match="modules of the model"):
        lowbit.param_groups(net, heads=["head"])


@over(BASIC, formats=["auto8", "dynamic"], backends=NATIVE)
def test_a_transformer_trains_to_torchs_loss(setup):
    tokens = torch.frombuffer(bytearray(built_in_text()), dtype=torch.uint8).to(DEVICE)
    start, steps, lr = Transformer(256, width=64, layers=1), 150, 1e-3 if setup.is_adam else 0.03
    held_out = sample_windows(tokens[-40000:], 64, torch.Generator().manual_seed(0))
    losses = []
    for make in (setup.ours, setup.torchs):
        net, generator = copy.deepcopy(start), torch.Generator().manual_seed(1)
        optimizer = make(net.parameters())
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = lr * lr_factor(step, steps)
            optimizer.zero_grad()
            net(sample_windows(tokens[:-40000], 8, generator)).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        losses.append(net(held_out).item())
    assert losses[1] < start(held_out).item() - 2
    assert losses[0] < losses[1] + 0.01
    if setup.format == "auto8":  # the paper's nearest rounding is biased, for better or worse
        assert losses[0] > losses[1] - 0.01

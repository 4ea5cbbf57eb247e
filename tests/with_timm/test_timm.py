"""timm's registry and models. `make test-timm` runs this, with a torchvision that imports."""

import copy

import pytest
import timm
import torch
from programs import LOWBIT, run, write
from table import assert_identical, is_quantized, snapshot, through_file
from timm.optim import create_optimizer_v2, list_optimizers

import lowbit
from lowbit.optim.catalogue import OPTIMIZERS

lowbit.integrations.timm.register()
lowbit.integrations.timm.register()  # a second call is harmless


def tiny_model():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=4, **sizes)


def losses(model, optimizer, steps):
    images = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(images), torch.arange(8) % 4)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:Muon takes every matrix")
def test_each_optimizer_trains_saves_and_resumes_by_its_name(name):
    def build(model):
        return create_optimizer_v2(model, f"lowbit_{name}", lr=5e-4, weight_decay=0.01, eps=1e-6)

    assert f"lowbit_{name.lower()}" in list_optimizers()
    optimizer = build(model := tiny_model())
    first, *_, last = losses(model, optimizer, steps=5)
    assert (type(optimizer), last < first) == (OPTIMIZERS[name], True)
    assert {group["lr"] for group in optimizer.param_groups} == {5e-4}
    assert is_quantized(optimizer, model.blocks[0].mlp.fc1.weight)
    resumed = build(other := copy.deepcopy(model))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    losses(model, optimizer, steps=2), losses(other, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop", "lookahead_adamw"])
def test_at_32_bits_a_name_follows_timms_own(name):
    settings = {"lr": 1e-4, "weight_decay": 0.1, "layer_decay": 0.8}
    ours, theirs = tiny_model(), tiny_model()
    ours.load_state_dict(theirs.state_dict())
    stem = name.split("_")[-1]
    optimizer = create_optimizer_v2(ours, name.replace(stem, f"lowbit_{stem}"), bits=32, **settings)
    expected = losses(theirs, create_optimizer_v2(theirs, name, **settings), steps=8)
    assert losses(ours, optimizer, steps=8) == pytest.approx(expected, rel=1e-3)


def test_timms_own_name_gets_ours_under_lowbit_run(tmp_path):
    source = """
        import timm.optim, torch
        print(timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2), "adamw").defaults["bits"])
    """
    out, _ = run(*LOWBIT, "run", write(tmp_path / "train.py", source), folder=tmp_path)
    assert out == "8\n"

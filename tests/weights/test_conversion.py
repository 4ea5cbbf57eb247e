"""`quantize_weights` and `dequantize_weights`: what they take, keep and refuse."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from int8 import Network, fit, grid_of, plain_copy, quantized, tokens
from table import assert_identical, through_file
from torch import nn

import lowbit
from lowbit.gradients.gradient_tensor import holder_of
from lowbit.gradients.spent import SpentGradient
from lowbit.state.int8.tensor import Int8Weight

FROZEN = Path(__file__).parents[1] / "frozen" / "int8-weights"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_parameters_keep_their_identity_ties_and_values(dtype):
    model = Network().to(dtype)
    model.block[0].weight.requires_grad_(False).note = "kept"
    params, before = list(model.parameters()), copy.deepcopy(model)
    report = lowbit.quantize_weights(model)
    assert report.quantized == ["table.weight", "block.0.weight", "block.2.weight"]
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert model.head.weight is model.table.weight
    for name in report.quantized:
        new, old = model.get_parameter(name), before.get_parameter(name)
        assert isinstance(new, Int8Weight) and isinstance(new, nn.Parameter)  # noqa: PT018
        assert (new.shape, new.dtype, new.requires_grad) == (old.shape, dtype, old.requires_grad)
        assert ((new.decoded(torch.float32) - old).abs() <= 0.501 * grid_of(new)).all()
        assert (127 * grid_of(new)).max() <= 1.11 * old.float().abs().max()
    assert lowbit.quantize_weights(model).bytes_before == report.bytes_after
    expected = model(tokens()).detach()
    lowbit.dequantize_weights(model)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    assert (model.block[0].weight.note, model.head.weight is params[0]) == ("kept", True)
    assert_identical(model(tokens()), expected)
    assert b"lowbit" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:a plain weight's momentum still holds")
def test_an_existing_optimizer_its_gradients_and_hooks_go_on():
    model, calls = Network(), []
    model.table.weight.register_hook(lambda _: calls.append(1))
    optimizer = lowbit.AdamW(model.parameters(), lr=1e-2, gradients="backward")
    losses = []
    for convert in (None, lowbit.quantize_weights, lowbit.dequantize_weights):
        if convert:
            convert(model)
        before = model.table.weight.detach().clone()
        for _ in range(3):
            losses.append(loss := model(tokens()))
            loss.backward()
            assert isinstance(holder_of(model.table.weight.grad), SpentGradient)
            optimizer.step()
        assert not torch.equal(model.table.weight, before)
    assert (len(calls), losses) == (9, sorted(losses, reverse=True))
    model.table.weight.grad = grad = torch.ones(50, 200)
    assert quantized(model).table.weight.grad is grad


def test_what_is_left_alone_has_its_reason():
    model = nn.ModuleDict(
        {
            "small": nn.Linear(8, 8, bias=False),
            "conv": nn.Conv1d(64, 64, 3, bias=False),
            "stable": lowbit.nn.StableEmbedding(64, 64),
            "renormed": nn.Embedding(64, 64, max_norm=1.0),
            "thin": nn.Embedding(4096, 2),
            "wide": nn.Linear(64, 64, dtype=torch.float64),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
            **{name: nn.Linear(64, 64) for name in ("a", "alias", "by_name", "by_module", "taken")},
        }
    )
    model.alias.weight.data = model.a.weight.data
    report = lowbit.quantize_weights(model, skip=["*_name", model.by_module])
    assert report.quantized == ["taken.weight"]
    expected = {"small": "min_size=4096", "conv": "not the weight", "stable": "StableEmbedding"}
    expected |= {"renormed": "max_norm", "thin": "short", "wide": "fp32, bf16 or fp16"}
    expected |= {"a": "shares", "alias": "shares", "by_name": "skip", "by_module": "skip"}
    for name, reason in expected.items():
        assert reason in report.left_alone[f"{name}.weight"]
    assert "Left alone: small.weight: under min_size=4096 elements." in str(report)
    assert lowbit.quantize_weights(model.small, min_size=0).quantized == ["weight"]


def test_skipping_either_user_of_a_tied_weight_leaves_it_alone():
    assert "table.weight" in lowbit.quantize_weights(Network(), skip="head").left_alone


def test_a_refusal_leaves_the_model_as_it_was():
    model = Network()
    with pytest.raises(ValueError, match="skip has 'haed', which is no module"):
        lowbit.quantize_weights(model, skip=["haed"])
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        lowbit.quantize_weights(model.parameters())
    view = model.block[2].weight[0]
    with pytest.raises(RuntimeError, match=r"'block\.2\.weight' cannot be converted"):
        lowbit.quantize_weights(model)
    del view
    model.block[2].weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match=r"'block\.2\.weight' holds infinity"):
        lowbit.quantize_weights(model)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("factored", [False, True])
def test_a_resume_is_exact(factored, assign):
    model = quantized(Network())
    optimizer = lowbit.AdamW(model.parameters(), factored=factored)
    fit(model, optimizer, range(3))
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    assert {type(x) for x in saved[0].values()} == {torch.Tensor}
    assert saved[0]["table.weight"].nbytes < 1.05 * model.table.weight.numel()
    other = quantized(Network())
    other.load_state_dict(saved[0], assign=assign)
    other.head.weight = other.table.weight  # `assign` unties any model's weights
    (resumed := lowbit.AdamW(other.parameters(), factored=factored)).load_state_dict(saved[1])
    for pair in ((model, optimizer), (other, resumed)):
        pair[1].param_groups[0]["lr"] *= 3
        fit(*pair, range(3, 6))
    assert_identical(other.state_dict(), model.state_dict())
    assert_identical(resumed.state_dict(), optimizer.state_dict())


def test_a_plain_checkpoint_loads_as_if_it_had_been_quantized():
    plain, model = Network(), quantized(Network())
    model.load_state_dict(plain.state_dict())
    assert_identical(model.state_dict(), quantized(plain).state_dict())


def test_bytes_that_do_not_fit_are_refused():
    saved = quantized(nn.Linear(128, 256, bias=False)).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(128, 256, bias=False).load_state_dict(saved)
    other = quantized(nn.Linear(256, 128, bias=False))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(RuntimeError, match=r"has shape \(256, 128\), not \(128, 256\)"):
        other.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="damaged, or from a later version"):
        other.load_state_dict({"weight": before["weight"][16:]})
    assert_identical(other.state_dict(), before)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_copy_of_model_and_optimizer_goes_on_alike_and_apart(copied):
    model = quantized(Network())
    fit(model, optimizer := lowbit.AdamW(model.parameters()), range(2))
    pair, before = copied((model, optimizer)), copy.deepcopy(model.state_dict())
    fit(*pair, range(2, 4))
    assert_identical(model.state_dict(), before)
    fit(model, optimizer, range(2, 4))
    assert_identical(pair[0].state_dict(), model.state_dict())


def test_changing_the_models_dtype_keeps_its_bytes():
    model = quantized(Network())
    optimizer, before = lowbit.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    model.bfloat16()
    assert_identical(model.state_dict()["head.weight"], before["head.weight"])
    fit(model, optimizer, range(2))
    assert not torch.equal(model.state_dict()["head.weight"], before["head.weight"])
    assert plain_copy(model).head.weight.dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"acts as torch\.float64"):
        fit(model.double(), optimizer, range(1))


@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, pickled])
@pytest.mark.parametrize("move", [nn.Module.bfloat16, nn.Module.float, nn.Module.share_memory])
def test_moving_a_model_keeps_its_weights_hooks_attributes_and_gradients(move, copied):
    model, seen = copied(quantized(Network())), []
    weight, model.head.weight.label = model.head.weight, "mine"
    model(tokens()).backward()
    weight.register_hook(seen.append), weight.register_post_accumulate_grad_hook(seen.append)
    awaiting_backward = model(tokens())
    move(model)(tokens()).backward()
    assert model.head.weight is model.table.weight is weight
    assert (len(seen), weight.label, weight.grad.dtype) == (2, "mine", model.block[0].bias.dtype)
    assert weight.is_shared() == model.block[0].bias.is_shared()
    assert awaiting_backward.requires_grad


@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, pickled])
def test_del_frees_a_model_without_the_garbage_collector(copied):
    quantized(Network())(tokens()).backward()  # torch's lazy imports hold on to their callers
    gc.disable()
    try:
        model = copied(quantized(Network())).bfloat16()
        fit(model, lowbit.AdamW(model.parameters()), range(2))
        parts = [weakref.ref(x) for x in (model.head, model.head.weight, model.head.weight.packed)]
        del model
        assert [x() for x in parts] == [None] * 3
    finally:
        gc.enable()


def test_a_shallow_copy_that_outlives_its_layer_says_how_to_move_it():
    layer = copy.copy(quantized(nn.Linear(64, 64)))
    with pytest.raises(RuntimeError, match=r"shallow copy.*quantize_weights\(model\) again"):
        layer.bfloat16()
    assert quantized(layer).bfloat16().weight.dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [False, True], ids=["outside", "inside"])
def test_a_copy_from_inference_mode_converts_both_ways(mode):
    plain = Network()
    model = quantized(copy.deepcopy(plain))
    with torch.inference_mode():
        plain_twin, twin = copy.deepcopy((plain, model))
    with torch.inference_mode(mode):
        assert_identical(quantized(plain_twin).state_dict(), model.state_dict())
        lowbit.dequantize_weights(twin)
    assert_identical(twin.state_dict(), plain_copy(model).state_dict())
    assert type(twin.head.weight) is nn.Parameter


@pytest.mark.parametrize("detach", [False, True])
def test_data_parallel_is_refused_when_it_would_copy_the_weights(detach, monkeypatch):
    monkeypatch.setattr(torch._C, "_broadcast_coalesced", lambda x, *_: [x, x], raising=False)
    model = nn.Linear(64, 64, device="meta")
    quantized(nn.Linear(64, 64))
    assert len(nn.parallel.replicate(model, [0, 1], detach)) == 2
    with pytest.raises(RuntimeError, match=r"DataParallel cannot copy 8-bit weights.* use DDP"):
        nn.parallel.replicate(quantized(model), [0, 1], detach)


def test_data_parallel_on_one_device_works():
    model = quantized(Network())
    assert_identical(nn.DataParallel(model, [0])(tokens()), model(tokens()))


def test_a_dequantized_model_pickles_without_lowbit():
    assert b"lowbit" not in pickle.dumps(plain_copy(quantized(Network())))


def test_to_empty_keeps_a_meta_model_in_8_bits():
    saved = quantized(nn.Linear(64, 64))
    model = quantized(nn.Linear(64, 64, device="meta")).to_empty(device=saved.bias.device)
    model.load_state_dict(saved.state_dict())
    assert_identical(model.state_dict(), saved.state_dict())


def test_a_transposed_weight_saves_its_own_values():
    layer, other = (quantized(nn.Linear(128, 128)) for _ in range(2))
    layer.weight = nn.Parameter(layer.weight.data.t())
    other.load_state_dict(layer.state_dict())
    assert ((other.weight - layer.weight).abs() < grid_of(other.weight)).all()


def test_a_model_on_the_meta_device_takes_a_small_checkpoint():
    saved = quantized(nn.Linear(64, 64))
    model = quantized(nn.Linear(64, 64, device="meta"))
    model.load_state_dict(saved.state_dict(), assign=True)
    assert_identical(model(inputs := torch.randn(2, 64)), saved(inputs))


@pytest.mark.parametrize("assign", [False, True])
def test_rebinding_a_state_dicts_tensors_leaves_the_model_training(assign):
    models = [quantized(nn.Linear(128, 128, bias=False))]
    models.append(copy.deepcopy(models[0]))
    saved, inputs = models[0].state_dict(), torch.randn(4, 128)
    if assign:
        models[0].load_state_dict(saved, assign=True)
    for position, model in enumerate(models):
        optimizer = lowbit.AdamW(model.parameters(), lr=0.01)
        for _ in range(2):
            model(inputs).square().sum().backward()
            optimizer.step()
            if position == 0:
                saved["weight"].data = saved["weight"].clone()
    assert_identical(*(model(inputs) for model in models))


def test_the_frozen_state_dict_and_pickle_open():
    frozen = torch.load(FROZEN / "v1.pt", torch.get_default_device(), weights_only=True)
    layer = quantized(nn.Linear(133, 31, bias=False))
    layer.load_state_dict(frozen["saved"])
    unpickled = torch.load(FROZEN / "v1.pickle", torch.get_default_device(), weights_only=False)
    for model in (layer, unpickled):
        assert_identical(model.state_dict(), frozen["saved"])
        assert_identical(plain_copy(model).weight, frozen["values"])
        assert b"lowbit" not in pickle.dumps(plain_copy(model.bfloat16()))

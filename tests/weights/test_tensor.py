"""Forward, backward and other code's writes, against a plain model with the same values."""

import contextlib
import copy
import gc
import shutil

import pytest
import torch
from int8 import Network, fit, grid_of, grid_steps, int8_weight, plain_copy, quantized, tokens
from table import DEVICE, assert_identical, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit.state.int8 import packing

FOREIGN = "changed by code outside lowbit"


def gradients(model, forward):
    (loss := forward(model)).backward()
    return [loss, *(param.grad for param in model.parameters())]


def under_autocast(model):
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(tokens())


FORWARDS = {
    "plain": lambda model: model(tokens()),
    "autocast": under_autocast,
    "checkpointed": lambda model: checkpoint(model, tokens(), use_reentrant=False),
    "accumulated": lambda model: model(tokens(1)).backward() or model(tokens()),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_loss_and_gradients_are_those_of_the_decoded_model(name):
    plain = plain_copy(model := quantized(Network()))
    found, expected = (gradients(x, FORWARDS[name]) for x in (model, plain))
    assert {type(x) for x in found} == {torch.Tensor}
    loose = {"rtol": 0.02, "atol": 2e-4} if name == "autocast" else {}  # bf16's ties may differ
    torch.testing.assert_close(found, expected, **loose)
    norms = [nn.utils.clip_grad_norm_(x.parameters(), 0.01) for x in (model, plain)]
    torch.testing.assert_close(*norms, **loose)


@pytest.mark.parametrize("name", ["plain", "autocast"])
def test_no_copy_of_a_weight_lives_from_forward_to_backward(name, monkeypatch):
    model, decoded, saved, decode = quantized(Network()), [], [], packing.decode_into

    def watched(values, *arguments):
        decode(values, *arguments)
        if len(values) != tokens().numel():  # the rows that were looked up are activations
            decoded.append(StorageWeakRef(values.untyped_storage()))

    monkeypatch.setattr(packing, "decode_into", watched)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = FORWARDS[name](model)
    gc.collect()
    assert [x.expired() for x in decoded] == [True] * 3
    own = {id(x.packed) for x in model.parameters() if x.dim() == 2}
    assert {id(x.packed) for x in saved if x.numel() >= 10_000} == own
    loss.backward()


@pytest.mark.parametrize("name", ["plain", "autocast"])
def test_a_step_between_forward_and_backward_raises(name):
    model = quantized(Network())
    loss = FORWARDS[name](model)
    train(lowbit.AdamW([model.head.weight]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_layers_that_read_their_weights_themselves_get_the_values(context):
    model = quantized(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval())
    plain, inputs = plain_copy(model), torch.randn(2, 5, 64)
    with context():
        torch.testing.assert_close(model(inputs), plain(inputs))
        for read in (lambda x: x.T[3:9:2].reshape(-1), lambda x: x.chunk(2)[1] + 1, torch.sum):
            assert_identical(read(model.linear1.weight).clone(), read(plain.linear1.weight))


def test_a_compiled_model_trains_as_the_eager_one():
    other = copy.deepcopy(model := quantized(Network()))
    fit(model, lowbit.AdamW(model.parameters()), range(3))
    fit(torch.compile(other, backend="aot_eager"), lowbit.AdamW(other.parameters()), range(3))
    assert grid_steps(other.head.weight, model.head.weight.clone()) < 0.1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch's compiler needs one for C++")
def test_the_compilers_cache_tells_a_square_weight_from_its_transpose(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    weight, inputs = int8_weight((128, 128)).detach(), torch.randn(8, 128)
    for view in (weight, weight.T):
        torch.testing.assert_close(torch.compile(torch.mm)(inputs, view), inputs @ view.clone())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trainable", [True, False])
def test_a_write_through_a_view_reaches_just_those_elements(trainable, dtype):
    weight = int8_weight(dtype=dtype).requires_grad_(trainable)
    before = weight.decoded(torch.float32)
    weight.data[3].zero_()
    weight.data.T[5, 7:9] = 0.01
    after = weight.decoded(torch.float32)
    assert not after[3].any()
    assert ((after[7:9, 5] - 0.01).abs() < 1.1 * grid_of(weight)[7:9, 5]).all()
    assert_identical(after[9:], before[9:])


@pytest.mark.parametrize("trainable", [True, False])
def test_a_tiny_step_that_repeats_adds_up(trainable):
    weight = int8_weight((32, 128)).requires_grad_(trainable)
    start, size = weight.detach().clone(), 0.02 * grid_of(weight)[3, 0]

    def nudge():
        for _ in range(500):
            weight.data[3, :4].add_(size)

    with pytest.warns(UserWarning, match=FOREIGN):
        nudge()
    assert ((weight - start)[3, :4].mean() / size).item() == pytest.approx(500, rel=0.5)


def by_hand(params):
    class Flat(torch.optim.SGD):
        def step(self):
            for param in params:
                param.data.view(-1).sub_(param.grad.view(-1), alpha=1e-4)

    return Flat(params)


OTHERS = {
    "plain": lambda x: torch.optim.AdamW(x, 1e-4, foreach=False),
    "foreach": lambda x: torch.optim.AdamW(x, 1e-4, foreach=True),
    "fused": lambda x: torch.optim.AdamW(x, 1e-4, fused=True),
    "Adafactor": lambda x: torch.optim.Adafactor(x, 5e-3),
    "through a view": by_hand,
    "bitsandbytes": lambda x: pytest.importorskip("bitsandbytes").optim.AdamW8bit(x, 1e-4),
    "CAME": lambda x: pytest.importorskip("came_pytorch").CAME(x, 2e-6),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_librarys_optimizer_moves_it_as_far_as_a_plain_weight_and_warns(name):
    weight = int8_weight()
    start, plain = weight.detach().clone(), nn.Parameter(weight.detach().clone())
    with pytest.warns(UserWarning, match=FOREIGN):
        train(OTHERS[name]([weight]), OTHERS[name]([plain]), steps=30)
    moved, expected = weight.detach() - start, plain.detach() - start
    assert ((moved * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.05)
    assert grid_steps(weight, plain) < 4


def test_what_could_not_reach_the_weight_raises():
    weight = int8_weight()
    before = weight.packed.clone()
    with pytest.raises(RuntimeError, match="cannot become a plain tensor"):
        weight.data = weight.data - 1
    with pytest.raises(RuntimeError, match="no floats in memory"):
        weight.data_ptr()
    with pytest.raises(BufferError, match=r"export weight\.clone"):
        torch.from_dlpack(weight.detach())
    with pytest.raises(RuntimeError, match="cannot work on an 8-bit weight"):
        weight.data.t_()
    with pytest.raises(IndexError):
        nn.functional.embedding(torch.tensor([64]), weight.cpu())
    assert_identical(weight.packed, before)

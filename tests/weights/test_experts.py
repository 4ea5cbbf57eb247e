"""Stacked experts in 8 bits, against plain stacks and against the matrix of all their rows."""

import copy
import warnings

import pytest
import torch
from int8 import GROUPED_MM, WITH_FEEDBACK, plain_copy
from table import assert_identical, slow_after
from torch import nn

import lowbit
from lowbit.state.int8 import packing
from lowbit.state.int8.tensor import Int8Weight

#: Rows of under 128 elements are merged, so that each matrix of the second is one row.
SHAPES = [(3, 20, 200), (3, 50, 40)]


class Experts(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.stack = nn.Parameter(0.02 * torch.randn(shape))


def mixture(family, implementation="eager"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 48, "vocab_size": 64, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **experts)
    return transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )


def test_experts_are_converted_only_when_asked_for_and_the_report_says_how():
    model = mixture("gpt_oss")
    stacks = [name for name, x in model.named_parameters() if x.dim() == 3]
    report = lowbit.quantize_weights(model)
    assert ["experts=True" in report.left_alone[name] for name in stacks] == [True, True]
    assert set(stacks) < set(lowbit.quantize_weights(model, experts=True).quantized)
    with pytest.raises(ValueError, match="experts must be True or False"):
        lowbit.quantize_weights(model, experts="no")


def test_a_convolution_inside_an_expert_is_no_stack():
    model = nn.ModuleDict({"expert": nn.Conv1d(64, 64, 3)})
    assert not lowbit.quantize_weights(model, experts=True).quantized


@pytest.mark.parametrize(("shape", "matrix"), [(SHAPES[0], (60, 200)), (SHAPES[1], (3, 2000))])
def test_a_stack_has_the_bytes_of_the_matrix_of_its_rows(shape, matrix):
    model, other = Experts(shape), Experts(shape)
    expected = Int8Weight.of(model.stack.detach().view(matrix).clone())
    for converted in (model, other):
        lowbit.quantize_weights(converted, experts=True)
    other.load_state_dict(model.state_dict())
    expected.packed[-28:-16] = torch.tensor(shape, dtype=torch.int32).view(torch.uint8)
    assert_identical(other.stack.packed, expected.packed)
    assert_identical(other.stack.detach().clone(), expected.clone().view(shape))
    with pytest.raises(ValueError, match="has shape"):
        packing.check_packed(expected.packed, (2, *shape[1:]))


OPTIMIZERS = {name: (kind, arguments) for name, (kind, _, arguments) in WITH_FEEDBACK.items()} | {
    "Lion": (lowbit.Lion, {"lr": 1e-4}),
    "LAMB": (lowbit.LAMB, {"lr": 1e-2}),
    "Adagrad": (lowbit.Adagrad, {"lr": 1e-3}),
    "torch's Adafactor": (lowbit.Adafactor, {"lr": 1e-2}),
    "CAME": (lowbit.CAME, {"lr": 1e-4}),
    "Prodigy": (lowbit.Prodigy, {"d0": 1e-4}),
    "Muon": (lowbit.Muon, {"lr": 1e-2}),
    "sums": (lowbit.AdamW, {"lr": 1e-4, "factored": True, "gradients": "quantized"}),
    "in backward": (lowbit.AdamW, {"lr": 1e-4, "factored": True, "gradients": "backward"}),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", slow_after(3, OPTIMIZERS))
def test_each_optimizer_moves_a_stack_as_it_moves_a_plain_one(name, shape):
    kind, arguments = OPTIMIZERS[name]
    lowbit.quantize_weights(model := Experts(shape), experts=True)
    plain, start = plain_copy(model), model.stack.detach().clone()
    grad = torch.randn(shape[0], shape[2], shape[1]).mT
    for trained in (model, plain):
        optimizer = kind(lowbit.param_groups(trained, experts=True), **arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "8-bit weights are only rounded")
            for _ in range(20):
                trained.stack.backward(grad)
                optimizer.step()
                optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    moved, expected = (x.stack.detach() - start for x in (model, plain))
    shares = (moved * expected).sum((1, 2)) / expected.square().sum((1, 2))
    assert shares.tolist() == pytest.approx([1] * len(shares), abs=0.1)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", GROUPED_MM])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_has_the_loss_and_gradients_of_the_decoded_one(family, implementation):
    lowbit.quantize_weights(model := mixture(family, implementation), experts=True)
    tokens, results = torch.randint(64, (2, 9)), []
    for x in (model, plain_copy(model)):
        (loss := x(tokens, labels=tokens).loss).backward()
        results.append([loss, *(param.grad for param in x.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="transformers asks for no address")
def test_grouped_mm_on_an_old_torch_says_what_it_needs():
    lowbit.quantize_weights(model := mixture("mixtral", "grouped_mm"), experts=True)
    with pytest.raises(NotImplementedError, match=r"needs torch 2\.11.*eager"):
        model(torch.randint(64, (2, 9)))

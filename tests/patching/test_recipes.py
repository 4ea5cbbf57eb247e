"""`quantize_weights=True` and the gradient modes under `patch`, in a plain loop."""

import copy
import pickle

import pytest
import torch
from table import assert_identical, needs_llvm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit.state.int8.tensor import Int8Weight

pytestmark = needs_llvm

SMALLEST = {"quantize_weights": True, "factored": True, "gradients": "quantized"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 64))


def has_8_bits(model):
    kinds = {isinstance(x, Int8Weight) for x in model.parameters() if x.dim() == 2}
    assert len(kinds) == 1
    return kinds.pop()


def train(model, optimizer, steps=3):
    tokens = torch.arange(64)
    for _ in range(steps):
        for half in tokens.chunk(2):
            (loss := nn.functional.cross_entropy(model(half), half)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def test_a_plain_loop_trains_as_one_that_asks_for_the_recipe_itself(capsys):
    lowbit.quantize_weights(explicit := network())
    loss = train(
        explicit, lowbit.AdamW(explicit.parameters(), factored=True, gradients="quantized")
    )
    with lowbit.patch(**SMALLEST):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        assert train(model, optimizer) == loss
    assert has_8_bits(model)
    usage = lowbit.memory_report(optimizer).recipes["this optimizer"]
    count = sum(x.numel() for x in model.parameters())
    [line] = [x for x in capsys.readouterr().err.splitlines() if "bytes each" in x]
    assert f"{count:,} trained parameters take {usage.total / count:.2f} bytes each" in line
    assert "(8 bits, computing in float32)" in line


def test_the_first_step_shows_weights_that_the_program_has_upcast(capsys):
    with lowbit.patch():
        model = network().bfloat16()
        optimizer = torch.optim.AdamW(model.parameters())
        train(model.float(), optimizer)
    assert capsys.readouterr().err.count("4.00 for weights (float32), 4.00 for gradients") == 1


@pytest.mark.parametrize("made", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_that_was_copied_or_unpickled_is_found(made):
    original = network()
    with lowbit.patch(quantize_weights=True):
        torch.optim.AdamW((model := made(original)).parameters())
    assert (has_8_bits(model), has_8_bits(original)) == (True, False)


def test_frozen_layers_of_the_model_are_converted_and_an_average_beside_it_is_not(capsys):
    with lowbit.patch(quantize_weights=True):
        both = nn.ModuleDict({"model": network(), "average": network().requires_grad_(False)})
        both.model[1].requires_grad_(False)
        temperature = nn.Parameter(torch.ones(()))
        train(both.model, torch.optim.AdamW([*both.parameters(), temperature]))
    assert (has_8_bits(both.model), has_8_bits(both.average)) == (True, False)
    assert "Frozen weights take 67." in capsys.readouterr().err


def test_a_head_that_is_tied_to_the_trained_part_saves_floats_too():
    with lowbit.patch(quantize_weights=True):
        model = nn.ModuleDict({"body": network(), "head": nn.Linear(256, 64, bias=False)})
        model.head.weight = model.body[0].weight
        torch.optim.AdamW(model.parameters())
    saved = model.state_dict()
    assert has_8_bits(model)
    assert type(saved["head.weight"]) is torch.Tensor
    assert saved["head.weight"] is saved["body.0.weight"]


def test_ddp_leaves_an_average_beside_the_model_in_floats(one_rank):
    with lowbit.patch(quantize_weights=True):
        both = nn.ModuleDict({"model": network(), "average": network().requires_grad_(False)})
        DistributedDataParallel(both)
    assert (has_8_bits(both.model), has_8_bits(both.average)) == (True, False)


def test_a_model_that_is_unpickled_with_its_optimizer_gets_8_bits_again():
    with lowbit.patch(**SMALLEST):
        model = network()
        train(model, optimizer := torch.optim.AdamW(model.parameters()))
        saved = pickle.dumps((model, optimizer))
    with lowbit.patch(**SMALLEST):
        resumed, resumed_optimizer = pickle.loads(saved)
        loss = train(resumed, resumed_optimizer)
    assert has_8_bits(resumed)
    assert loss == pytest.approx(train(model, optimizer), rel=1e-3)


def test_a_line_says_that_a_kept_state_dict_does_not_follow_the_training(capsys):
    with lowbit.patch(**SMALLEST):
        model = network()
        optimizer, kept = torch.optim.AdamW(model.parameters()), [model.state_dict()]
        kept.clear()
        train(model, optimizer)
        assert "holds a state_dict()" not in capsys.readouterr().err
        kept.append(model.state_dict())
        train(model, optimizer)
    assert capsys.readouterr().err.count("holds a state_dict()") == 1


def test_a_parameter_in_no_known_module_is_refused_before_any_is_converted():
    earlier = network()
    with lowbit.patch(quantize_weights=True):
        model = network()
        with pytest.raises(RuntimeError, match=r"in no known module.*--quantize-weights"):
            torch.optim.AdamW([*model.parameters(), *earlier.parameters()])
    assert not has_8_bits(model)


def test_an_optimizer_that_would_stay_is_refused_only_if_it_has_matrices():
    with lowbit.patch(**SMALLEST):
        model = network()
        with pytest.raises(RuntimeError, match=r"SGD cannot be replaced.*'factored'"):
            torch.optim.SGD([{"params": model.parameters()}])
        assert not isinstance(torch.optim.SGD([model[1].bias]), lowbit.SGD)
        with pytest.raises(RuntimeError, match=r"Adadelta cannot be replaced.*--quantize-weights"):
            train(model, torch.optim.Adadelta(model.parameters()))
    assert_identical(model.state_dict(), network().state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"master_bits": 24}, "leave out master_bits"),
        ({"block_size": 64}, "block_size=128"),
        ({"quantize_weights": "yes"}, "quantize_weights must be one of False, True"),
    ],
)
def test_options_that_8_bit_weights_cannot_have_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        lowbit.patch(**{"quantize_weights": True} | options)


def test_ddp_gets_a_converted_model_and_the_line_names_its_buckets(one_rank, capsys):
    with lowbit.patch(**SMALLEST):
        model = DistributedDataParallel(network())
        assert has_8_bits(model)
        train(model, torch.optim.AdamW(model.parameters()))
    assert "DDP's buckets hold a float copy" in capsys.readouterr().err


def test_ddp_is_refused_with_stepping_in_backward_before_any_weight_changes(one_rank):
    with lowbit.patch(**SMALLEST | {"gradients": "backward"}):
        model = network()
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*--gradients quantized"):
            DistributedDataParallel(model)
    assert not has_8_bits(model)


def test_removing_the_patch_gives_torchs_classes_their_methods_back():
    def methods():
        return nn.Module.__init__, nn.Module.__setstate__, DistributedDataParallel.__init__

    before = methods()
    with lowbit.patch(**SMALLEST):
        assert set(methods()).isdisjoint(before)
    assert methods() == before


def test_the_flags_of_run_become_its_options(command, monkeypatch):
    seen = []
    monkeypatch.setattr(lowbit.patching, "check_patch", lambda _, options: seen.append(options))
    flags = ("--quantize-weights", "--gradients", "backward", "--factored", "--offload")
    command("run", *flags, "absent.py")
    assert seen == [SMALLEST | {"gradients": "backward", "offload": True}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gradients", "sums"], "gradients must be one of None, 'quantized', 'backward'"),
        (["--quantize-weights", "--master-bits", "24"], "leave out master_bits"),
        (["--gradients", "backward", "--option", "max_grad_norm=1"], "--gradients quantized"),
    ],
)
def test_run_refuses_flags_that_cannot_work_before_it_starts_the_program(flags, message, command):
    code, _, errors = command("run", *flags, "absent.py")
    assert code
    assert message in " ".join(errors.split())

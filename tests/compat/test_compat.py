"""`lowbit.compat.bitsandbytes`, against the real package."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from table import (
    DEVICE,
    assert_identical,
    error,
    is_quantized,
    nothing_prepared,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)

from lowbit.compat import bitsandbytes as bnb

real = pytest.importorskip("bitsandbytes")
pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="compares with bitsandbytes' CPU kernels"),
    pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU"),
]

NAMES = [
    n
    for n, x in vars(real.optim).items()
    if inspect.isclass(x) and issubclass(x, torch.optim.Optimizer)
]


def arguments_for(name):
    if "SGD" in name or "LARS" in name:
        return {"lr": 0.01, "momentum": 0.9, "weight_decay": 5.0}
    # bitsandbytes caps LAMB's direction before its bias correction on the CPU, and after it on
    # a GPU, which ours follows. With these betas the correction is 1.
    return {"weight_decay": 5.0} | ({"betas": (0.0, 0.0)} if "LAMB" in name else {})


@pytest.fixture(autouse=True)
def managers():
    found = [package.optim.GlobalOptimManager.get_instance() for package in (bnb, real)]
    yield found
    for manager in found:
        manager.initialize()


def assert_alike(ours, theirs, bound):
    start = twins(params_of(ours))
    train(ours, theirs, steps=12)
    for found, truth, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert error(found, truth, first.detach()) < (bound if is_quantized(ours, found) else 1e-3)


def test_the_package_has_every_class_of_bitsandbytes_and_no_other():
    assert sorted(bnb.optim.__all__) == sorted([*NAMES, "GlobalOptimManager"])


@pytest.mark.parametrize("name", NAMES)
def test_each_class_has_the_same_signature_and_takes_the_same_steps(name):
    kinds = [getattr(package.optim, name) for package in (bnb, real)]
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(x).parameters.values()] for x in kinds
    )
    assert ours[:-1] == theirs

    if name.endswith("AdEMAMix32bit"):  # its own cannot step; this is the same by default
        kinds[1] = real.optim.AdEMAMix
    params = weights((16, 512), (100,))
    ours, theirs = (kind(twins(params), **arguments_for(name)) for kind in kinds)
    assert_alike(ours, theirs, 0.15 if "Lion" in name else 0.03)
    assert [is_quantized(ours, p) for p in params_of(ours)] == ["8bit" in name, False]
    assert ours.defaults["offload"] == name.startswith("Paged")

    rebuilt = type(ours)(twins(params_of(ours)), **ours.defaults)
    rebuilt.load_state_dict(ours.state_dict())
    train(ours, rebuilt, restored := pickle.loads(pickle.dumps(ours)), steps=1)
    assert_identical([snapshot(rebuilt), snapshot(restored)], [snapshot(ours)] * 2)


def values_to_try(name, default):
    if isinstance(default, bool):
        return [True, False]
    if name == "betas":
        return [(-0.1, *default[1:]), (1.0, *default[1:]), (*default[:-1], 1.0)]
    return {"optim_bits": [4, 8, 32], "args": []}.get(name, [-1, 0, 1e-4, 1.5])


def refuses(kind, arguments):
    try:
        kind(weights((4,)), **arguments)
    except (ValueError, NotImplementedError):
        return True
    return False


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_value_that_bitsandbytes_refuses_is_refused_or_takes_effect(name):
    ours, theirs = (getattr(package.optim, name) for package in (bnb, real))
    start, gradients = weights((16, 512)), torch.randn(3, 16, 512)

    def stepped(arguments):
        optimizer = ours(twins(start), **arguments, backend="torch")
        [param] = params_of(optimizer)
        for param.grad in gradients * torch.tensor([1, 1e-3, 1]).view(3, 1, 1):
            optimizer.step()
        return param, is_quantized(optimizer, param)

    usual, refused = arguments_for(name), 0
    for key, listed in list(inspect.signature(theirs).parameters.items())[1:]:
        for value in values_to_try(key, listed.default):
            arguments = usual | {key: value}
            refused += (they_refuse := refuses(theirs, arguments))
            if not they_refuse or refuses(ours, arguments):
                continue
            param, quantized = stepped(arguments)
            if key == "optim_bits":
                assert (value, quantized) == (8, True)
            elif key == "max_unorm":
                assert value == 0  # no cap, which is what 8-bit state gets
            else:
                assert error(param, stepped(usual)[0], start[0].detach()) > 1e-5, (key, value)
    assert refused


def test_lambs_cap_is_on_the_corrected_direction():
    [param] = weights((300,))
    [start] = twins([param])
    train(bnb.optim.LAMB([param], lr=0.1, max_unorm=0.5), steps=1)
    assert (param - start).norm().item() == pytest.approx(0.05 * start.norm().item(), rel=1e-4)


def test_overrides_act_as_in_bitsandbytes(managers):
    source, optimizers = (
        torch.nn.Sequential(*(torch.nn.Linear(128, 64, False) for _ in range(4))),
        [],
    )
    for package, manager in zip((bnb, real), managers, strict=True):
        model = copy.deepcopy(source)
        manager.register_parameters(model.parameters())
        manager.override_config(model[0].weight, "optim_bits", 32)
        optimizers.append(package.optim.Adam8bit(model.parameters()))
        manager.override_config([model[1].weight], key_value_dict={"lr": 0.1, "betas": (0.5, 0.9)})
        manager.register_module_override(model[2], "weight", {"min_8bit_size": 10**6})
        optimizers[-1].model = model
    assert_alike(*optimizers, 0.03)
    ours = optimizers[0]
    assert [is_quantized(ours, p) for p in params_of(ours)] == [False, True, False, True]
    ours.load_state_dict(optimizers[1].state_dict())
    assert [is_quantized(ours, p) for p in params_of(ours)] == [False, True, False, True]


def test_the_real_managers_overrides_act_on_our_classes_as_on_its_own(managers):
    optimizers = []
    source = torch.nn.Sequential(*(torch.nn.Linear(128, 64, False) for _ in range(3)))
    for package in (bnb, real):
        model = copy.deepcopy(source)
        managers[1].override_config(model[0].weight, "lr", 0.1)
        managers[1].register_module_override(model[1], "weight", {"optim_bits": 32})
        optimizers.append(package.optim.Adam8bit(model.parameters()))
    assert_alike(*optimizers, 0.03)
    ours = optimizers[0]
    assert [is_quantized(ours, p) for p in params_of(ours)] == [True, False, True]


def test_an_override_counts_in_mid_run_and_only_for_its_own_parameter(managers):
    embedding, unrelated = torch.nn.Embedding(64, 128), torch.nn.Embedding(64, 128)
    managers[1].register_module_override(unrelated, "weight", {"optim_bits": 32})
    train(optimizer := bnb.optim.Adam8bit(embedding.parameters()), steps=2)
    assert is_quantized(optimizer, embedding.weight)
    with nothing_prepared():
        train(optimizer, steps=1)
    managers[1].register_module_override(embedding, "weight", {"optim_bits": 32})
    train(optimizer, steps=1)
    assert not is_quantized(optimizer, embedding.weight)


def embedding_and_linear():
    return torch.nn.Sequential(torch.nn.Embedding(64, 128), torch.nn.Linear(128, 128, False))


def test_trainer_gets_the_32_bit_embeddings_that_it_asks_for(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = embedding_and_linear()
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]),
        optimizer_cls_and_kwargs=(bnb.optim.AdamW, {"optim_bits": 8}),
    )
    train(optimizer := trainer.create_optimizer(), steps=2)
    assert [is_quantized(optimizer, layer.weight) for layer in model] == [False, True]


def test_lora_plus_gets_the_32_bit_embeddings_that_it_asks_for():
    peft = pytest.importorskip("peft")
    from peft.optimizers import create_loraplus_optimizer

    config = peft.LoraConfig(r=32, target_modules=["1"], modules_to_save=["0"])
    model = peft.get_peft_model(embedding_and_linear(), config)
    optimizer = create_loraplus_optimizer(model, bnb.optim.Adam8bit, lr=1e-3, loraplus_lr_ratio=4)
    train(optimizer, steps=2)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 3
    for name, param in trained.items():
        assert is_quantized(optimizer, param) == ("lora_" in name)


def test_a_groups_betas_are_sgds_momentum():
    params = weights((100,))
    groups = ([{"params": twins(params), "betas": (0.5, 0.0)}] for _ in range(2))
    assert_alike(*(x.optim.SGD(g, 0.1, 0.9) for x, g in zip((bnb, real), groups, strict=True)), 0)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adam"])
def test_a_scheduler_cycles_the_same_values_also_after_a_switch_in_mid_run(name):
    def start(package, params):
        optimizer = getattr(package.optim, name)(twins(params), **arguments_for(name))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=30)
        return optimizer, scheduler

    def assert_go_alike(*runs):
        first = params_of(runs[0][0])[0].detach().clone()
        for _ in range(10):
            train(*(optimizer for optimizer, _ in runs), steps=1)
            [scheduler.step() for _, scheduler in runs]
        assert error(*(params_of(optimizer)[0] for optimizer, _ in runs), first) < 1e-3

    params = weights((100,))
    assert_go_alike(start(bnb, params), theirs := start(real, params))
    ours = start(bnb, params_of(theirs[0]))
    ours[0].load_state_dict(theirs[0].state_dict(), move_to_device=False)
    ours[1].load_state_dict(theirs[1].state_dict())
    assert_go_alike(ours, theirs)


def test_a_groups_own_momentum_warns_and_torchs_checkpoint_restores_its_own():
    params = weights((100,))
    with pytest.warns(UserWarning, match="ignores a group's momentum"):
        ours = bnb.optim.SGD([{"params": params, "momentum": 0.5}], 0.1, 0.9)
    assert_alike(ours, torch.optim.SGD(twins(params), 0.1, 0.5), 0)
    train(theirs := torch.optim.RMSprop(twins(params), alpha=0.7))
    (ours := bnb.optim.RMSprop(twins(params_of(theirs)))).load_state_dict(
        copy.deepcopy(theirs.state_dict())
    )
    assert_alike(ours, theirs, 0)


@pytest.mark.parametrize("name", ["Embedding", "StableEmbedding"])
def test_embeddings_load_its_weights_and_keep_32_bits(name):
    theirs, ours = getattr(real.nn, name)(100, 128), getattr(bnb.nn, name)(100, 128, None, None)
    assert ours.weight.std().item() == pytest.approx(theirs.weight.std().item(), rel=0.05)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(torch.arange(9)), theirs(torch.arange(9)))
    train(optimizer := bnb.optim.AdamW8bit(ours.parameters()), steps=1)
    assert not is_quantized(optimizer, ours.weight)


def test_older_arguments_and_lowbits_own_are_taken():
    params = weights((16, 512))
    optimizer = bnb.optim.AdamW(
        params, betas="(0.8, 0.9)", percentile_clipping=100, block_wise=True, seed=3
    )
    assert (optimizer.defaults["betas"], optimizer.defaults["seed"]) == ((0.8, 0.9), 3)
    holder = SimpleNamespace(optim_bits=8, min_8bit_size=7, max_unorm=0.0, skip_zeros=False)
    assert bnb.optim.Adam(params, args=holder).defaults["min_size"] == 7
    with pytest.warns(UserWarning, match="bitsandbytes ignores momentum=0.9; here it acts"):
        assert bnb.optim.RMSprop8bit(params, momentum=0.9).defaults["momentum"] == 0.9


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p, _: bnb.optim.Adam8bit(p, percentile_clipping=5), "use max_grad_norm"),
        (lambda p, _: bnb.optim.Adam8bit(p, block_wise=False), "block_wise can only be True"),
        (lambda p, _: bnb.optim.Adam32bit(p, optim_bits=8), "cannot have optim_bits=8"),
        (lambda p, _: bnb.optim.Adagrad8bit(p, optim_bits=32), "cannot have optim_bits=32"),
        (lambda p, _: bnb.optim.LAMB8bit(p, max_unorm=1e-4), "get no cap; use LAMB32bit"),
        (lambda p, _: bnb.optim.LAMB(p, adam_w_mode=False), "bitsandbytes ignores it"),
        (lambda p, _: bnb.optim.LAMB(p, max_unorm=-1), "max_unorm must be"),
        (lambda p, _: bnb.optim.SGD8bit(p), "missing a required argument: 'lr'"),
        (lambda p, _: bnb.optim.Lion(p, eps=1), "unexpected argument 'eps'"),
        (lambda p, m: m.override_config(p, "is_sparse", True), "cannot be overridden"),
        (lambda p, m: m.override_config(p, "lr", "x") or train(bnb.optim.Adam(p)), "lr must be"),
        (lambda p, _: bnb.functional, "stands in for bitsandbytes' optim and nn"),
    ],
)
def test_what_cannot_work_raises(mistake, message, managers):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        mistake(weights((4,)), managers[0])

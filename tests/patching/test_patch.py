"""`lowbit.patch`, in this process and on the real libraries."""

import abc
import copy
import importlib.util
import inspect
import io
import pickle
import sys
import types
import typing

import pytest
import torch
from table import error, is_quantized, needs_llvm, params_of, ready, train, twins, weights
from torch.testing._internal.two_tensor import TwoTensor

import lowbit

pytestmark = needs_llvm

CLASSES = [
    ("torch.optim", "AdamW", {}, 8),
    ("torch.optim", "Adam", {"weight_decay": 0.1}, 8),
    ("torch.optim", "SGD", {"lr": 0.01, "momentum": 0.9}, 8),
    ("torch.optim", "RMSprop", {}, 8),
    ("torch.optim", "Adagrad", {}, 8),
    ("bitsandbytes.optim", "AdamW8bit", {}, 8),
    ("bitsandbytes.optim", "Adam", {"optim_bits": 8}, 8),
    ("bitsandbytes.optim", "AdamW32bit", {}, 32),
    ("torchao.optim", "AdamW8bit", {"block_size": 256, "bf16_stochastic_round": False}, 8),
    ("torch.optim", "Adafactor", {}, 8),
    ("transformers.optimization", "Adafactor", {"beta1": 0.9}, 8),
    ("came_pytorch", "CAME", {"lr": 1e-3}, 8),
    ("prodigyopt", "Prodigy", {"d0": 1e-3}, 8),
    ("schedulefree", "AdamWScheduleFree", {}, 8),
]


@pytest.mark.parametrize(("module", "name", "arguments", "bits"), CLASSES, ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_run_that_began_without_the_patch_goes_on_under_it(module, name, arguments, bits, capsys):
    library = pytest.importorskip(module)
    original = getattr(library, name)
    with torch.compiler.set_stance("force_eager"):
        train(theirs := ready(original(weights((32, 256)), **arguments)), steps=3)
        torch.save(theirs.state_dict(), file := io.BytesIO())
        start = twins(params_of(theirs))
        with lowbit.patch():
            ours = getattr(library, name)((param for param in twins(start)), **arguments)
            assert isinstance(ours, getattr(library, name))
        ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(ours, theirs, steps=3)
    assert getattr(library, name) is original
    has_codes = bits == 8 and (module, name) != ("torch.optim", "Adafactor")
    assert is_quantized(ours, params_of(ours)[0]) == has_codes
    assert error(*params_of(ours), *params_of(theirs), start[0].detach()) < 0.05
    [line] = [x for x in capsys.readouterr().err.splitlines() if x.startswith("lowbit:")]
    assert line.startswith(f"lowbit: {module}.{name} is replaced by lowbit's")
    assert line.endswith(f"with {bits}-bit state")


def test_factored_reaches_adam_and_leaves_the_others_as_they_are(capsys):
    with lowbit.patch(factored=True, bits=2):
        adam, sgd = torch.optim.AdamW(weights((64, 128))), torch.optim.SGD(weights((64, 128)))
    train(adam, steps=1)
    assert "exp_avg_ratio:levels2:128:codes" in adam.state[params_of(adam)[0]]
    assert not isinstance(sgd, lowbit.SGD)
    said = capsys.readouterr().err
    assert "lowbit's AdamW, with 2-bit state, factored=True\n" in said
    assert "SGD stays as it is: SGD got an unexpected argument 'factored'" in said


def test_only_the_optimizer_classes_of_the_named_libraries_change(capsys):
    bnb = pytest.importorskip("bitsandbytes")
    watched = (bnb, bnb.nn, bnb.functional, bnb.optim, torch.optim)
    before = [dict(vars(module)) for module in watched]
    with lowbit.patch("bitsandbytes"):
        changed = [
            {name for name, value in vars(module).items() if old.get(name) is not value}
            for module, old in zip(watched, before, strict=True)
        ]
    optimizers = {name for name, x in before[3].items() if isinstance(x, type)}
    assert changed == [set(), set(), set(), optimizers - {"GlobalOptimManager"}, set()]
    assert [dict(vars(module)) for module in watched] == before
    assert "no optimizer was replaced" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (lambda: torch.zeros(3), {"differentiable": True}, "differentiable=True is not supported"),
        (lambda: TwoTensor(torch.ones(3), torch.ones(3)), {}, "a TwoTensor is not supported"),
    ],
)
def test_what_we_refuse_keeps_the_original_and_says_so(make, arguments, reason, capsys):
    original, param = torch.optim.AdamW, make().requires_grad_()
    with lowbit.patch():
        kept = torch.optim.AdamW([{"params": iter([param])}], **arguments)
        copied = pickle.dumps(kept) if arguments else None
    assert (isinstance(kept, original), params_of(kept)[0] is param) == (True, True)
    assert kept.param_groups[0].keys() == original([param], **arguments).param_groups[0].keys()
    assert f"torch.optim.AdamW stays as it is: {reason}" in capsys.readouterr().err
    assert not copied or type(pickle.loads(copied)) is original


def test_subclasses_and_optimizers_that_we_lack_stay_and_are_named(capsys):
    earlier = torch.optim.AdamW(weights((3,)))
    with lowbit.patch():

        class Logging(torch.optim.AdamW, abc.ABC):
            def __init__(self, params, prefix=""):
                super().__init__(params)

        own, lacking = Logging(weights((64, 128))), torch.optim.Adadelta(weights((3,)))
        train(own), train(lacking)
        ours = torch.optim.AdamW(weights((3,)))
        assert [isinstance(x, torch.optim.AdamW) for x in (earlier, own, ours)] == [True] * 3
        assert [isinstance(ours, x) for x in (Logging, torch.optim.SGD)] == [False] * 2
        assert list(inspect.signature(Logging).parameters) == ["params", "prefix"]
        signature = inspect.signature(torch.optim.AdamW)
    assert signature == inspect.signature(torch.optim.AdamW)
    assert own.state[params_of(own)[0]]["exp_avg"].dtype == torch.float32
    said = capsys.readouterr().err
    assert said.count("Logging stays as it is: it is a subclass") == 1
    assert said.count("Adadelta stays as it is: lowbit has no such optimizer") == 1


def test_a_class_that_the_program_has_changed_stays(capsys):
    with lowbit.patch():
        step, calls = torch.optim.SGD.step, []
        torch.optim.SGD.step = lambda self: calls.append(step(self))
        for _ in range(2):
            train(torch.optim.SGD(weights((3,))), steps=1)
    assert len(calls) == 2
    assert "SGD stays as it is: the program has changed its step" in capsys.readouterr().err


def test_a_class_that_only_torch_compile_has_changed_is_still_replaced():
    with lowbit.patch():
        kind = torch.optim.AdamW
        kind._init_group = torch.compiler.disable(kind._init_group)  # as its first use does
        assert type(kind(weights((3,)))) is lowbit.AdamW


def test_torchaos_way_to_set_the_learning_rate_acts():
    torchao = pytest.importorskip("torchao.optim")
    with lowbit.patch():
        optimizer = torchao.Adam8bit([param := torch.nn.Parameter(torch.zeros(1))])
    optimizer.param_groups[0]["lr"].fill_(0.5)
    param.grad = torch.ones(1)
    optimizer.step()
    assert param.item() == pytest.approx(-0.5)


def test_a_stand_in_that_outlives_the_patch_builds_the_original():
    original, finders = torch.optim.AdamW, list(sys.meta_path)
    with lowbit.patch():
        from torch.optim.adamw import AdamW

        assert type(AdamW(weights((3,)))) is lowbit.AdamW
    assert isinstance(AdamW(weights((3,))), original)
    assert sys.meta_path == finders


def test_a_mistake_in_the_patch_raises_and_patches_nothing():
    original = torch.optim.AdamW
    for arguments, options, message in [
        (["apex"], {}, "lowbit can patch 'torch'"),
        ([], {"bits": 7}, "bits must be"),
        ([], {"lr": 1.0}, "'lr' is none of lowbit's options"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lowbit.patch(*arguments, **options)
    assert torch.optim.AdamW is original
    with lowbit.patch(), pytest.raises(RuntimeError, match="patched this program already"):
        lowbit.patch()


def test_an_original_that_names_itself_in_super_still_works(capsys):
    came = pytest.importorskip("came_pytorch")

    class Earlier(came.CAME):
        pass

    plain = came.CAME(start := weights((8, 16)), lr=1e-3)
    with lowbit.patch(factored=True):  # which our CAME does not take
        from came_pytorch.CAME import CAME

        class Later(CAME):
            pass

        kept = [kind(twins(start), lr=1e-3) for kind in (CAME, Earlier, Later)]
        train(plain, *kept, steps=2)
        assert CAME is came.CAME
    assert all(torch.equal(*start, *params_of(optimizer)) for optimizer in kept)
    assert "CAME stays as it is" in capsys.readouterr().err
    assert type(sys.modules["came_pytorch.CAME"]) is types.ModuleType


def test_a_program_can_assign_to_a_class_in_the_module_that_defines_it(monkeypatch):
    module = sys.modules["torch.optim.sgd"]
    original = module.SGD
    with lowbit.patch():
        with monkeypatch.context() as changes:
            changes.setattr(module, "SGD", dict)
            assert module.SGD is dict
        assert module.SGD is torch.optim.SGD
    assert module.SGD is original


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        *[("torch.optim", name, {}) for name in ("Adam", "RMSprop", "Adagrad", "Adafactor")],
        ("torch.optim", "SGD", {"momentum": 0.5, "maximize": True}),
        ("bitsandbytes.optim", "AdEMAMix8bit", {"alpha": 3.0}),
        ("bitsandbytes.optim", "PytorchLARS", {"momentum": 0.5}),
        ("torchao.optim", "AdamW4bit", {"eps": 1e-3}),
        ("transformers.optimization", "Adafactor", {"relative_step": False}),
        ("came_pytorch", "CAME", {}),
    ],
    ids=str,
)
def test_an_optimizer_is_built_again_from_the_defaults_of_another(module, name, arguments):
    library = pytest.importorskip(module)
    with lowbit.patch(seed=3):
        kind = getattr(library, name)
        old = kind(weights((3, 3)), lr=0.25, **arguments)
        new = kind(weights((3, 3)), **old.defaults)
        subclass = type("Own", (kind,), {})(weights((3, 3)), **old.defaults)

        class Forwarding(kind):
            def __init__(self, params, **arguments):
                super().__init__(params, **arguments)

        assert Forwarding(weights((3, 3)), **old.defaults).defaults == subclass.defaults
        with pytest.raises(TypeError, match="colour"):
            kind(weights((3, 3)), **old.defaults, colour="red")
        with pytest.raises(TypeError, match="seed"):
            kind(weights((3, 3)), lr=0.25, seed=3)
    assert (type(new), new.defaults) == (type(old), old.defaults)
    assert subclass.defaults == getattr(library, name)([torch.ones(1)], 0.25, **arguments).defaults


def test_a_subclass_can_have_a_base_with_a_metaclass():
    class Registering(type):
        pass

    class Steps(typing.Protocol):
        def step(self): ...

    with lowbit.patch():

        class Typed(torch.optim.SGD, Steps):
            pass

        class Both(Registering, type(torch.optim.SGD)):
            pass

        class Registered(torch.optim.SGD, Registering("Base", (), {}), metaclass=Both):
            pass

        plain = torch.optim.SGD(start := weights((3,)))
        train(plain, *(built := [Typed(twins(start)), Registered(twins(start))]))
        assert [isinstance(x, Typed) for x in (plain, *built)] == [False, True, False]
    torch.testing.assert_close([params_of(x) for x in built], [start] * 2)


def test_an_original_is_pickled_on_either_side_of_the_patch():
    original, earlier = torch.optim.AdamW, torch.optim.AdamW(weights((3,)))
    train(earlier)
    with lowbit.patch(bits=4):
        files = [pickle.dumps(earlier, protocol) for protocol in (2, pickle.HIGHEST_PROTOCOL)]
        assert isinstance(pickle.loads(files[0]), torch.optim.AdamW)
        stand_in, kept = torch.optim.AdamW, copy.deepcopy(earlier)
    for file in (*files, pickle.dumps(kept), pickle.dumps(earlier)):
        loaded = pickle.loads(file)
        assert (b"lowbit" in file, type(loaded)) == (False, original)
        torch.testing.assert_close(loaded.state_dict()["state"], earlier.state_dict()["state"])
    assert pickle.loads(pickle.dumps(stand_in)) is original


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_copy_is_an_instance_of_what_the_original_would_be(name, copied):
    def answers():
        optimizer = copied(getattr(torch.optim, name)(weights((3,))))
        kinds = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
        return [isinstance(optimizer, kind) for kind in kinds]

    expected = answers()
    with lowbit.patch():
        assert answers() == expected
        assert not isinstance(copied(lowbit.SGD(weights((3,)))), torch.optim.SGD)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(
    ("dtype", "options", "steps_before"),
    [(torch.float32, {}, 0), (torch.float32, {}, 2), (torch.bfloat16, {"master_bits": 32}, 0)],
)
def test_adagrad_shares_its_sums_with_a_child(dtype, options, steps_before):
    [param] = weights((32, 128), dtype=dtype)
    start = param.detach().float().clone()
    arguments = {"initial_accumulator_value": 0.5}
    theirs = torch.optim.Adagrad([true := torch.nn.Parameter(start.clone())], **arguments)
    with lowbit.patch(**options):
        ours = torch.optim.Adagrad([param.share_memory_()], **arguments)

    def step(optimizer):
        [own] = params_of(optimizer)
        own.grad = torch.ones_like(own)
        optimizer.step()

    for _ in range(steps_before):
        step(ours)
    with pytest.warns(UserWarning, match="gives Adagrad 32-bit state"):
        ours.share_memory()
    step(ours)
    (child := torch.multiprocessing.get_context("fork").Process(target=step, args=[ours])).start()
    child.join()
    step(ours)
    for _ in range(steps_before + 3):
        step(theirs)
    torch.testing.assert_close(
        ours.state[param]["sum"], theirs.state[true]["sum"], rtol=0.01, atol=0
    )
    assert error(ours.master_weight(param), true, start) < 0.01


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_an_absent_package_is_not_found_beside_a_finder_of_the_old_kind(monkeypatch, tmp_path):
    old_finder = types.SimpleNamespace(find_module=lambda name, path=None: None)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, old_finder])
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "prodigyopt", raising=False)
    with lowbit.patch("prodigyopt"):
        assert importlib.util.find_spec("prodigyopt") is None

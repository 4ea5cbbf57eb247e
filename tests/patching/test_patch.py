"""`lowbit.patch`, in this process and on the real libraries."""

import abc
import inspect
import io
import pickle
import sys

import pytest
import torch
from references import ready
from table import error, is_quantized, needs_llvm, params_of, train, twins, weights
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

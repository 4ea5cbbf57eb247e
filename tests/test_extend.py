"""An optimizer written outside the package."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from table import (
    BACKENDS,
    EVERY_BACKEND,
    FORMATS,
    assert_identical,
    error,
    is_quantized,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.extend import Optimizer, Rule, Slot, scalar

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "radam.py")
RAdam = runpy.run_path(EXAMPLE)["RAdam"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["auto8", "auto4", "dynamic", "fp32"])
def test_the_example_follows_torchs_radam(name, backend):
    options, bound = FORMATS[name]
    [a] = weights((16, 512))
    [b], [start] = twins([a]), twins([a])
    train(RAdam([a], backend=backend, **options), torch.optim.RAdam([b]), steps=30)
    assert error(a, b, start) < bound


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_users_optimizer_gets_checkpoints_and_every_option(backend):
    options = {"backend": backend, "master_bits": 24, "max_grad_norm": 1.0, "maximize": True}
    first = RAdam(weights((16, 300), dtype=torch.bfloat16), **options)
    lowbit.quantize_gradients(first)
    train(first, steps=2)
    second = RAdam(twins(params_of(first)), **options)
    lowbit.quantize_gradients(second)
    second.load_state_dict(through_file(first.state_dict()))
    train(first, second, steps=2)
    assert is_quantized(second, params_of(second)[0])
    assert_identical(snapshot(second), snapshot(first))


def test_a_users_optimizer_takes_torchs_checkpoint_and_refuses_anothers():
    theirs, ours = torch.optim.RAdam(weights((16, 512))), RAdam(weights((16, 512)))
    train(theirs)
    ours.load_state_dict(theirs.state_dict())
    found, truth = (
        x["state"][0]["exp_avg"] for x in (ours.dense_state_dict(), theirs.state_dict())
    )
    assert error(found, truth) < 0.03
    with pytest.raises(ValueError, match=r"lacks .'betas'"):
        ours.load_state_dict(lowbit.SGD(params_of(ours)).state_dict())


def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    *_, last, keys = capsys.readouterr().out.splitlines()
    assert float(last.split()[-1]) < 0.1
    assert "exp_avg:ratio8:128:codes" in keys


def test_the_manuals_example_steps():
    scope = {}
    text = (Path(EXAMPLE).parents[1] / "docs" / "extending.md").read_text()
    exec(text.split("```python")[1].split("```")[0], scope)
    param = torch.nn.Parameter(torch.zeros(16, 512))
    train(scope["Signum"]([param], lr=0.5), steps=1)
    assert torch.equal(param, -0.5 * param.grad.sign())


def custom(update, slots=(Slot("m"),), declared=None):  # noqa: B008
    class Switched(Rule):
        def __init__(self, switch):
            self.switch = switch

    Switched.slots, Switched.update, Switched.__abstractmethods__ = slots, update, frozenset()

    class Custom(Optimizer):
        def rule(self, group):
            return Switched(group["switch"])

        def scalars(self, group, step):
            return {"lr": group["lr"]}

    Custom.slots = slots if declared is None else declared
    return Custom([torch.nn.Parameter(torch.zeros(4))], {"lr": 1.0, "switch": 1.0}, {})


def test_a_rules_attributes_choose_its_kernel():
    traced = []
    optimizer = custom(lambda self, w, g, state: traced.append(self.switch) or w + self.switch)
    for switch in (1.0, 1.0, 10.0, 1.0):
        optimizer.param_groups[0]["switch"] = switch
        train(optimizer, steps=1)
    assert params_of(optimizer)[0].tolist() == [13.0] * 4
    assert traced == [1.0, 10.0]


@dataclass(frozen=True)
class DataclassRule(Rule):
    momentum_is_used: bool = False


@pytest.mark.parametrize(
    ("base", "members"), [(DataclassRule, {}), (Rule, {"__slots__": ("switch",)})]
)
def test_an_attribute_counts_outside_a_dataclasss_fields_and_in_python_slots(base, members):
    members = {**members, "slots": (), "update": lambda self, w, g, state: w + self.switch}
    kind, optimizer = type("Switched", (base,), members), custom(None)
    for switch in (1.0, 10.0):
        (rule := kind()).switch = switch
        optimizer.rule = lambda group, rule=rule: rule
        train(optimizer, steps=1)
    assert params_of(optimizer)[0].tolist() == [11.0] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda _, w, g, state: None,), "the weight that it returns must be"),
        ((lambda _, w, g, state: state.update(n=g) or w,), r"left \['m', 'n'\] in state"),
        ((lambda _, w, g, state: state.update(m=0.0) or w,), "m must be an expression"),
        ((lambda _, w, g, state: w - scalar("rate") * g,), "scalars gives no 'rate'"),
        ((lambda _, w, g, state: w if g > 0.0 else g,), r"use where\(\)"),
        ((lambda _, w, g, state: w - (g != 0) * 1.0,), r"write a.equals\(b\)"),
        ((lambda _, w, g, state: w - (g == w) * 1.0,), r"write a.equals\(b\)"),
        ((None, (Slot("m"),), ()), "slots lacks its rule's"),
        ((None, (Slot("step"),)), "distinct identifiers"),
        ((None, (Slot("a:b"),)), "distinct identifiers"),
        ((None, (Slot("m", over="v"),)), "must be over a squared slot"),
        ((None, (Slot("v", squared=True),)), "needs signed=False"),
    ],
)
def test_mistakes_get_errors_that_name_them(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(custom(*arguments), steps=1)

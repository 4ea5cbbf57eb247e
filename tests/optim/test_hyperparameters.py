"""A rule's arithmetic on `state.hyper`, which runs on the host."""

import math
from fractions import Fraction

import pytest
import torch
from table import BACKENDS, twins, weights

import lowbit
from lowbit.engine.scalars import completed, hyperparameters_of
from lowbit.extend import (
    Optimizer,
    Rule,
    Slot,
    State,
    clamp,
    fma,
    maximum,
    minimum,
    scalar,
    sign,
    where,
)
from lowbit.ir.expr import in_order

H = State.hyper
GROUP = {"lr": 0.3, "betas": (0.9, 1 - 1e-9), "weight_decay": 0.1, "zero": 0}
#: Each formula, and its value at step t. fp32 would round beta2 to 1.
FORMULAS = {
    "decay": (lambda h: 1 - h.lr * h.weight_decay, lambda t: 1 - 0.3 * 0.1),
    "correction": (
        lambda h: (1 - h.beta2**h.step).sqrt() / (1 - h.beta1**h.step),
        lambda t: math.sqrt(1 - (1 - 1e-9) ** t) / (1 - 0.9**t),
    ),
    "brackets": (lambda h: h.lr - (h.beta1 - h.step) / (h.lr * 2), lambda t: 0.3 - (0.9 - t) / 0.6),
    "powers": (lambda h: (-2.0) ** h.step * h.step**-h.lr, lambda t: (-2.0) ** t * t**-0.3),
    "limits": (
        lambda h: minimum(h.lr, 1 / h.step) + maximum(h.step, 2) + clamp(h.step, 2.0, math.inf),
        lambda t: min(0.3, 1 / t) + 2 * max(t, 2),
    ),
    "others": (
        lambda h: fma(h.lr, abs(2 - h.step), sign(2 - h.step)),
        lambda t: 0.3 * abs(2 - t) + (t < 2) - (t > 2),
    ),
    "conditions": (
        lambda h: where((h.step > 1) & (h.beta2 < 1) | h.lr.equals(0), h.lr, -1.0),
        lambda t: 0.3 if t > 1 else -1.0,
    ),
    "guarded root": (
        lambda h: where(h.step > 2, (h.step - 2.5).sqrt(), h.lr),
        lambda t: math.sqrt(t - 2.5) if t > 2 else 0.3,
    ),
    "division by zero": (lambda h: minimum(h.lr / h.zero, 7.0), lambda t: 7.0),
}


def optimizer_with(update, dtype=torch.float32, options=(), **group):
    class Given(Rule):
        slots = ()

        def update(self, weight, grad, state):
            return update(weight, state.hyper)

    class Custom(Optimizer):
        slots = ()

        def rule(self, group):
            return Given()

    param = torch.nn.Parameter(torch.ones(4, dtype=dtype))
    param.grad = torch.ones_like(param)
    return param, Custom([param], GROUP | group, dict(options))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_computed_in_float64_and_rounded_once(name, dtype, backend):
    formula, truth = FORMULAS[name]
    param, optimizer = optimizer_with(lambda w, h: w * formula(h), dtype, {"backend": backend})
    for step in range(1, 5):
        param.data.fill_(1.0)
        optimizer.step()
        assert param.tolist() == torch.full_like(param, truth(step)).tolist()


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_reaches_the_kernel_as_one_scalar(name):
    assert [node.op for node in in_order([FORMULAS[name][0](H)])] == ["scalar"]


def test_arithmetic_on_a_named_scalar_stays_in_the_kernel():
    assert (scalar("lr") * H.beta1).op == "mul"


@pytest.mark.parametrize("name", FORMULAS)
def test_a_tensor_on_a_device_is_not_read(name):
    """Reading a tensor on the meta device raises."""
    formula = FORMULAS[name][0](H) * H.lr
    given = hyperparameters_of(GROUP | {"lr": torch.tensor(0.3, device="meta")}, 3)
    assert completed(given, frozenset([str(formula.detail)]))[formula.detail].is_meta


@pytest.mark.parametrize("value", [3, True, Fraction(1, 4), torch.tensor(0.5), torch.ones(1)])
def test_any_kind_of_number_is_a_hyperparameter_and_other_entries_are_left_alone(value):
    others = {"name": "head", "mask": torch.ones(3), "nothing": None}
    param, optimizer = optimizer_with(lambda w, h: w + h.gain, gain=value, **others)
    optimizer.step()
    assert param.tolist() == [1 + float(value)] * 4


def test_groups_have_their_own_values_and_a_change_traces_nothing():
    traced = []
    first, optimizer = optimizer_with(lambda w, h: traced.append(1) or w + h.lr * h.step, lr=1.0)
    optimizer.step()
    [second] = twins([first])
    second.grad = first.grad
    optimizer.add_param_group({"params": [second], "lr": 10.0})
    optimizer.param_groups[0]["lr"] = 3.0
    optimizer.step()
    assert (first[0].item(), second[0].item(), len(traced)) == (8.0, 12.0, 1)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, h: w * (1 - h.weight_decy), "no 'weight_decy'.*Did you mean 'weight_decay'"),
        (lambda w, h: w * h.betas, r"no 'betas'.*'beta1', 'beta2'"),
        (lambda w, h: w * scalar("step size"), "no 'step size'"),
        (lambda w, h: w**2, r"write x \* x"),
        (lambda w, h: w * min(h.lr, 1.0), r"use where\(\)"),
    ],
)
def test_a_mistake_is_named_before_any_weight_changes(update, message):
    param, optimizer = optimizer_with(update)
    with pytest.raises(TypeError, match=message):
        optimizer.step()
    assert param.tolist() == [1.0] * 4


def trained(kind, **arguments):
    torch.manual_seed(0)
    [param] = weights((4, 8))
    optimizer = kind([param], **arguments)
    for _ in range(3):
        param.grad = torch.randn_like(param)
        optimizer.step()
    return param.detach()


def test_a_stray_key_in_a_group_does_not_replace_an_item_of_betas():
    def with_stray_key(params):
        optimizer = lowbit.AdamW(params)
        optimizer.param_groups[0]["beta1"] = 0.0
        return optimizer

    assert torch.equal(trained(with_stray_key), trained(lowbit.AdamW))


def test_a_subclass_that_scales_lr_in_scalars_leaves_the_decay_as_it_was():
    class Halved(lowbit.AdamW):
        def scalars(self, group, step):
            scalars = super().scalars(group, step)
            return scalars | {"lr": scalars["lr"] / 2}

    found = trained(Halved, lr=0.2, weight_decay=0.5)
    assert torch.equal(found, trained(lowbit.AdamW, lr=0.1, weight_decay=1.0))


def test_a_subclass_can_replace_a_scalar_by_its_released_name():
    class WithoutDecay(lowbit.Lion):
        def scalars(self, group, step):
            return super().scalars(group, step) | {"1 - lr * weight_decay": 1.0}

    found = trained(WithoutDecay, lr=0.1, weight_decay=0.5)
    assert torch.equal(found, trained(lowbit.Lion, lr=0.1))


@pytest.mark.parametrize(
    ("kind", "name", "given", "same"),
    [
        (lowbit.Adagrad, "step_size", {"lr": 0.1}, {"lr": 0.05}),
        (lowbit.Adafactor, "relative step", {"lr": 0.1}, {"lr": 0.05}),
        (lowbit.Adafactor, "least rms", {"eps": (None, 8.0)}, {"eps": (None, 4.0)}),
        (lowbit.CAME, "added to residuals", {"eps": (0, 8.0)}, {"eps": (0, 4.0)}),
    ],
)
def test_a_subclass_can_halve_a_scalar_whose_name_has_changed(kind, name, given, same):
    class Halving(kind):
        def scalars(self, group, step):
            scalars = dict(super().scalars(group, step))
            return scalars | {name: scalars[name] / 2}

    found = trained(Halving, **{"lr": 0.1} | given)
    torch.testing.assert_close(found, trained(kind, **{"lr": 0.1} | same))
    assert not torch.allclose(found, trained(kind, **{"lr": 0.1} | given))


def test_a_group_may_hold_anything_under_keys_of_its_own():
    numpy = pytest.importorskip("numpy")
    others = numpy.str_("head"), numpy.float32, float, torch.tensor(1j), {}, numpy.array("int")
    param = torch.nn.Parameter(torch.zeros(1))
    optimizer = lowbit.SGD([{"params": [param], **dict(zip("abcdef", others, strict=True))}], lr=1)
    param.grad = torch.ones(1)
    optimizer.step()
    assert param.item() == -1


def test_a_subclass_can_give_scalars_another_group():
    class Warming(lowbit.Adagrad):
        def scalars(self, group, step):
            return super().scalars(group | {"lr": group["lr"] / step}, step)

    torch.testing.assert_close(trained(Warming), trained(lowbit.Adagrad, lr_decay=1.0))


def test_a_subclasss_rule_can_read_the_released_scalars():
    class ByName(Rule):
        slots = (Slot("sum", signed=False, squared=True),)

        def update(self, weight, grad, state):
            state["sum"] += grad * grad
            return weight - scalar("step_size") * grad / (state["sum"].sqrt() + state.eps)

    class Custom(lowbit.Adagrad):
        def rule(self, group):
            return ByName()

    torch.testing.assert_close(trained(Custom, lr_decay=0.5), trained(lowbit.Adagrad, lr_decay=0.5))

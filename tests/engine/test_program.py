"""A program that is kept steps as a new one would, whatever changes in between."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from table import (
    EVERY_COMPILED,
    NATIVE,
    OPTIMIZERS,
    assert_identical,
    nothing_prepared,
    over,
    params_of,
    raw_snapshot,
    snapshot,
    train,
    twins,
    weights,
)
from torch.testing._internal.two_tensor import TwoTensor

import lowbit
from lowbit.engine import params_to_step, preparation
from lowbit.state.options import pin

CODES = "exp_avg:ratio8:128:codes"


def rebind(tensor, change):
    tensor.data = change(tensor.data)


def free(tensor):
    tensor.untyped_storage().resize_(0)


#: Each gets the optimizer, its first parameter with a gradient in place, and that one's state.
#: After these it must step.
CHANGES = {
    "nothing": lambda o, p, s: None,
    "lr": lambda o, p, s: o.param_groups[1].update(lr=torch.tensor(0.5)),
    "seed": lambda o, p, s: o.param_groups[0].update(seed=5),
    "format": lambda o, p, s: o.param_groups[0].update(bits=4),
    "rule": lambda o, p, s: o.param_groups[0].update(amsgrad=True),
    "clipping": lambda o, p, s: o.defaults.update(max_grad_norm=0.1),
    "pin": lambda o, p, s: pin(p),
    "order": lambda o, p, s: o.param_groups[0]["params"].reverse(),
    "group": lambda o, p, s: o.param_groups[1]["params"].insert(
        0, o.param_groups[0]["params"].pop()
    ),
    "listed twice": lambda o, p, s: (
        o.state.pop(o.param_groups[0]["params"].pop()) and o.param_groups[0]["params"].append(p)
    ),
    "tied": lambda o, p, s: rebind(p, lambda _: params_of(o)[1].data),
    "new memory": lambda o, p, s: rebind(p, torch.clone),
    "strides": lambda o, p, s: rebind(p, torch.t),
    "dtype": lambda o, p, s: [rebind(x, torch.Tensor.bfloat16) for x in (p, p.grad)],
    "no gradient": lambda o, p, s: setattr(p, "grad", None),
    "gradient's strides": lambda o, p, s: setattr(p, "grad", p.grad.t()),
    "negated gradient": lambda o, p, s: setattr(p, "grad", p.grad._neg_view()),
    "autograd's zeros": lambda o, p, s: setattr(p, "grad", torch._efficientzerotensor(p.shape)),
    "new counter": lambda o, p, s: s.update(step=s["step"] + 5),
    "wrapper's key": lambda o, p, s: s.update(slow=torch.ones(3)),
    "keys in another order": lambda o, p, s: s.update(step=s.pop("step")),
    "moved codes": lambda o, p, s: rebind(s[CODES], torch.clone),
    "transposed codes": lambda o, p, s: s[CODES].t_(),
    "counter": lambda o, p, s: s["step"].add_(7),
    "float counter": lambda o, p, s: s.update(step=s["step"].float()),
    "number": lambda o, p, s: s.update(number=9),
    "no state": lambda o, p, s: s.clear(),
    "assigned slot": lambda o, p, s: s.update(exp_avg=torch.ones_like(p)),
    "counter set back": lambda o, p, s: s["step"].zero_(),
    "residual": lambda o, p, s: s.update({"residual:8": s[CODES]}),
}
#: After these it must raise, with that message.
REFUSED = {
    "sparse gradient": (lambda o, p, s: setattr(p, "grad", p.grad.to_sparse()), "is sparse"),
    "freed gradient": (lambda o, p, s: free(p.grad), "memory has been freed"),
    "freed gradient with an offset": (
        lambda o, p, s: free(setattr(p, "grad", torch.ones(129, 128)[1:]) or p.grad),
        "memory has been freed",
    ),
    "gradient of another type": (
        lambda o, p, s: setattr(p, "grad", TwoTensor(p.grad, p.grad * 2)),
        "TwoTensor is not supported",
    ),
    "cast codes": (lambda o, p, s: rebind(s[CODES], torch.Tensor.float), "codes' has dtype"),
    "short codes": (lambda o, p, s: s[CODES].resize_(3), "codes' has shape"),
    "renamed codes": (lambda o, p, s: s.update(other=s.pop(CODES)), f"lacks '{CODES}'"),
}


def nothing_kept():
    """Without fingerprints no check passes, so every step prepares all its parameters again."""
    return mock.patch.object(preparation, "fingerprints", return_value=None)


def changed(make, change):
    torch.manual_seed(0)
    params = weights((128, 128), (128, 128), (128, 128), (9,))
    optimizer = make([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}])
    train(optimizer, steps=3)
    change(optimizer, params[0], optimizer.state[params[0]])
    return optimizer, params


with_and_without_a_pass = pytest.mark.parametrize(
    "make", [lowbit.AdamW, lowbit.LAMB], ids=["AdamW", "LAMB"]
)


@pytest.mark.parametrize("name", CHANGES)
@with_and_without_a_pass
def test_a_change_between_steps_acts_as_it_does_on_a_new_program(make, name):
    def outcome():
        optimizer, params = changed(make, CHANGES[name])
        before = twins(params_of(optimizer))
        optimizer.step(), optimizer.step()
        for param, old in zip(params_of(optimizer), before, strict=True):
            assert torch.equal(param, old) == (param.grad is None)
        return raw_snapshot(optimizer), [param._version for param in params]

    kept = outcome()
    with nothing_kept():
        assert_identical(kept, outcome())


@pytest.mark.parametrize("name", REFUSED)
@with_and_without_a_pass
@pytest.mark.parametrize("program", [nullcontext, nothing_kept], ids=["kept", "new"])
def test_a_change_that_a_new_program_refuses_is_refused_by_a_kept_one(program, make, name):
    change, message = REFUSED[name]
    with program():
        optimizer, _ = changed(make, change)
        before = raw_snapshot(optimizer)
        with pytest.raises((RuntimeError, ValueError), match=f"parameter 0 of group 0.*{message}"):
            optimizer.step()
    assert_identical(raw_snapshot(optimizer), before)


@pytest.mark.parametrize("key", [CODES, "exp_avg_sq:log8:128:grids", "step"])
def test_state_whose_memory_has_been_freed_is_refused_before_any_weight_changes(key):
    train(optimizer := lowbit.AdamW(params := weights((9,), (128, 128))), steps=3)
    before = twins(params)
    free(optimizer.state[params[1]][key])
    for attempt in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match=f"the memory of '{key}' has been freed"):
            attempt()
    assert_identical(params, before)


@pytest.mark.parametrize("conjugated", ["gradient", "momentum"])
def test_a_lazily_conjugated_view_at_the_same_address_counts_as_its_values(conjugated):
    params = weights((9,), dtype=torch.complex64)
    optimizers = lowbit.AdamW(params), torch.optim.AdamW(twins(params))
    train(*optimizers, steps=3)
    for optimizer, conjugate in zip(optimizers, (torch.conj, torch.conj_physical), strict=True):
        [param] = params_of(optimizer)
        rebind(
            param.grad if conjugated == "gradient" else optimizer.state[param]["exp_avg"], conjugate
        )
        optimizer.step()
    torch.testing.assert_close(*map(params_of, optimizers))


def test_an_interrupt_while_the_groups_are_read_leaves_nothing_stale():
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in range(3)]
    optimizer = lowbit.SGD([{"params": params[:2], "lr": 1.0}, {"params": params[2:], "lr": 100.0}])
    for param in params:
        param.grad = torch.ones(1)
    optimizer.step(), optimizer.step()
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())
    interrupted = mock.patch.object(params_to_step, "distinct", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.step()
    assert [param.item() for param in params] == [-3, -102, -300]


def test_without_fingerprints_every_step_prepares_again():
    """Else the comparisons in this file would be of a thing with itself."""
    with nothing_kept():
        train(optimizer := lowbit.AdamW(weights((128, 128))), steps=3)
        with nothing_prepared(), pytest.raises(AssertionError, match="prepared again"):
            optimizer.step()


@over(OPTIMIZERS, ["auto8", "fp32"], EVERY_COMPILED)
def test_a_kept_program_equals_new_ones_with_clipping_and_rows_of_many_widths(setup):
    def start():
        torch.manual_seed(0)
        params = weights((1, 8), (1, 1024), (20, 16), (2, 300))
        train(optimizer := setup.ours(params, max_grad_norm=1.0, min_size=300), steps=2)
        return optimizer

    kept = start()
    with nothing_prepared():
        train(kept, steps=1)
    with nothing_kept():
        train(new := start(), steps=1)
    assert_identical((snapshot(kept), kept.grad_norm), (snapshot(new), new.grad_norm))


def test_a_step_follows_a_rule_that_the_step_itself_has_changed():
    class Switching(lowbit.SGD):
        def rule(self, group):
            return super().rule(group | {"nesterov": bool(self.state)})

    param = torch.nn.Parameter(torch.zeros(1))
    optimizer, param.grad = Switching([param], lr=1.0, momentum=0.5), torch.ones(1)
    optimizer.step(), optimizer.step()
    assert param.item() == -1 - (1 + 0.5 * 1.5)


@over(OPTIMIZERS, ["auto8"], NATIVE)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_new_gradients_and_hyperparameters_build_no_new_program(setup, limit, monkeypatch):
    optimizer = setup.ours(weights((128, 128), (1, 9)), max_grad_norm=limit)
    train(optimizer, steps=2)
    monkeypatch.delattr("lowbit.engine.program.Program")
    optimizer.param_groups[0]["lr"] /= 2
    train(optimizer, steps=2)
    assert [state["step"] for state in optimizer.state.values()] == [4, 4]


@pytest.mark.parametrize("mode", [lowbit.step_in_backward, lowbit.quantize_gradients])
def test_a_gradient_mode_keeps_its_programs(mode, monkeypatch):
    params = weights((128, 128), (9,))
    mode(optimizer := lowbit.AdamW(params))
    for step in range(4):
        if step == 2:
            monkeypatch.delattr("lowbit.engine.program.Program")
        sum(param.square().sum() for param in params).backward()
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [4, 4]


def test_a_monitor_keeps_the_program(monkeypatch):
    model = torch.nn.Linear(128, 128)
    optimizer = lowbit.AdamW(model.parameters())
    with lowbit.Monitor(optimizer, model):
        train(optimizer, steps=2)
        monkeypatch.delattr("lowbit.engine.program.Program")
        train(optimizer, steps=2)
    assert optimizer.state[model.weight]["step"] == 4


@with_and_without_a_pass
def test_gradients_that_come_and_go_prepare_no_parameter_again(make):
    def start():
        torch.manual_seed(0)
        train(optimizer := make(weights(*[(2, 128)] * 8), min_size=0, max_grad_norm=1.0), steps=2)
        return optimizer

    def step_random_halves(optimizer):
        for _ in range(6):
            for param in params_of(optimizer):
                param.grad = torch.randn_like(param) if torch.rand(()) < 0.5 else None
            optimizer.step()
        return snapshot(optimizer)

    kept = start()
    with nothing_prepared():
        found = step_random_halves(kept)
    with nothing_kept():
        assert_identical(found, step_random_halves(start()))

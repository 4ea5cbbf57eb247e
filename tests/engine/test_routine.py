"""The shortcut for the usual step gives what the long way does, whatever changes in between."""

import pytest
import torch
from table import (
    ANY_SHAPE,
    EVERY_COMPILED,
    assert_identical,
    over,
    params_of,
    raw_snapshot,
    snapshot,
    train,
    weights,
)

import lowbit
from lowbit.engine import routine
from lowbit.engine.preparation import Preparation
from lowbit.state.options import pin

CODES = "exp_avg:ratio8:128:codes"


def rebind(tensor, change):
    tensor.data = change(tensor.data)


#: Each gets the optimizer, its first parameter with a gradient in place, and that one's state.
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
    "sparse gradient": lambda o, p, s: setattr(p, "grad", p.grad.to_sparse()),
    "freed gradient": lambda o, p, s: p.grad.untyped_storage().resize_(0),
    "counter": lambda o, p, s: s["step"].add_(7),
    "float counter": lambda o, p, s: s.update(step=s["step"].float()),
    "number": lambda o, p, s: s.update(number=9),
    "no state": lambda o, p, s: s.clear(),
    "cast codes": lambda o, p, s: rebind(s[CODES], torch.Tensor.float),
    "short codes": lambda o, p, s: s[CODES].resize_(3),
    "renamed codes": lambda o, p, s: s.update(other=s.pop(CODES)),
    "assigned slot": lambda o, p, s: s.update(exp_avg=torch.ones_like(p)),
    "counter set back": lambda o, p, s: s["step"].zero_(),
    "residual": lambda o, p, s: s.update({"residual:8": s[CODES]}),
}


def outcome(change):
    torch.manual_seed(0)
    params = weights((128, 128), (128, 128), (128, 128), (9,))
    optimizer = lowbit.AdamW([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}])
    train(optimizer, steps=2)
    change(optimizer, params[0], optimizer.state[params[0]])
    try:
        optimizer.step(), optimizer.step()
    except (RuntimeError, ValueError) as error:
        return str(error), raw_snapshot(optimizer)
    return snapshot(optimizer), [param._version for param in params]


@pytest.mark.parametrize("name", CHANGES)
def test_it_ends_as_the_long_way_does(name, monkeypatch):
    short = outcome(CHANGES[name])
    monkeypatch.setattr(routine, "_Guards", None)
    assert_identical(short, outcome(CHANGES[name]))


@over(ANY_SHAPE, ["auto8", "fp32"], EVERY_COMPILED)
def test_so_it_does_with_clipping_and_rows_of_many_widths(setup, monkeypatch):
    def run():
        torch.manual_seed(0)
        params = weights((8,), (1024,), (20, 16), (2, 300))
        train(optimizer := setup.ours(params, max_grad_norm=1.0, min_size=300), steps=2)
        return snapshot(optimizer), optimizer.grad_norm

    short = run()
    monkeypatch.setattr(routine, "_Guards", None)
    assert_identical(short, run())


def test_it_follows_a_rule_that_the_step_itself_has_changed():
    class Switching(lowbit.SGD):
        def rule(self, group):
            return super().rule(group | {"nesterov": bool(self.state)})

    param = torch.nn.Parameter(torch.zeros(1))
    optimizer, param.grad = Switching([param], lr=1.0, momentum=0.5), torch.ones(1)
    optimizer.step(), optimizer.step()
    assert param.item() == -1 - (1 + 0.5 * 1.5)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_the_usual_step_takes_it(limit, monkeypatch):
    optimizer = lowbit.AdamW(weights((128, 128), (9,)), max_grad_norm=limit)
    train(optimizer, steps=1)
    monkeypatch.delattr(Preparation, "update_for")
    train(optimizer, steps=2)
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]

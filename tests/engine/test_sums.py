"""Slots and sums per row, column and tensor, through a rule that has them all."""

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from sharded import mesh_of, spread, step_alike, whole
from table import (
    EVERY_BACKEND,
    assert_identical,
    error,
    is_quantized,
    nothing_prepared,
    params_of,
    raw_snapshot,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Replicate, Shard

from lowbit.engine.rule import Sum, TwoPassRule
from lowbit.extend import Optimizer, Slot, scalar
from lowbit.formats.base import Per

SMALL = {"rows": Per.ROW, "columns": Per.COLUMN, "total": Per.TENSOR}
SHAPES = [(33, 300), (3, 20, 130), (5, 7)]


class FactoredRule(TwoPassRule):
    """Momentum, divided by the root of a second moment that is factored as Adafactor's is."""

    slots = (Slot("momentum"), *(Slot(name, per=per) for name, per in SMALL.items()))

    def first_pass(self, weight, grad, state):
        return {f"new {name}": Sum(grad * grad, per) for name, per in SMALL.items()}

    def between(self, values, scalars):
        return {name: 0.9 * values[name] + values[f"new {name}"] for name in SMALL}

    def update(self, weight, grad, state):
        rows, columns, total = (state.computed(name, per) for name, per in SMALL.items())
        state["momentum"] = 0.9 * state["momentum"] + grad
        return weight - scalar("lr") * state["momentum"] / (rows * columns / total).sqrt()


class Factored(Optimizer):
    slots, rule_class = FactoredRule.slots, FactoredRule

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.01}, options)

    def rule(self, group):
        return self.rule_class()

    def scalars(self, group, step):
        return {"lr": group["lr"], "step": float(step)}


class FactoredInFloat64(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__([torch.nn.Parameter(param.detach().double()) for param in params], {})

    @torch.no_grad()
    def step(self):
        for param in params_of(self):
            state, squares = self.state[param], param.grad.square()
            new = {
                "momentum": param.grad,
                "rows": squares.sum(-1, keepdim=True),
                "columns": squares.sum(-2, keepdim=True),
                "total": squares.sum().reshape(1),
            }
            state |= {name: 0.9 * state.get(name, 0) + x for name, x in new.items()}
            second_moment = state["rows"] * state["columns"] / state["total"]
            param -= 0.01 * state["momentum"] / second_moment.sqrt()


def assert_follows(ours, truth, start, bound):
    for param, expected, first in zip(params_of(ours), params_of(truth), start, strict=True):
        assert error(whole(param), expected, first.detach()) < bound
        for name in SMALL:
            torch.testing.assert_close(ours.state[param][name], truth.state[expected][name].float())


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(("bits", "bound"), [(32, 1e-5), (8, 0.03)])
def test_a_factored_rule_follows_float64(backend, bits, bound):
    start = [*weights(*SHAPES), torch.nn.Parameter(torch.randn(130, 40).t() * 0.01)]
    ours, truth = Factored(twins(start), backend=backend, bits=bits), FactoredInFloat64(start)
    train(ours, truth, steps=2)
    with nothing_prepared():
        train(ours, truth, steps=1)
    assert_follows(ours, truth, start, bound)
    assert is_quantized(ours, params_of(ours)[0]) == (bits == 8)


def test_small_slots_resume_exactly_and_outlast_a_change_of_format():
    train(first := Factored(weights(*SHAPES)), steps=2)
    second = Factored(twins(params_of(first)))
    second.load_state_dict(through_file(first.state_dict()))
    with second.dense_state():
        assert second.state[params_of(second)[1]]["columns"].shape == (3, 1, 130)
    train(first, second, steps=2)
    assert_identical(snapshot(second), snapshot(first))

    second.param_groups[0]["bits"] = 16
    train(first, second, steps=1)
    for ours, theirs in zip(second.state.values(), first.state.values(), strict=True):
        assert_identical([ours[name] for name in SMALL], [theirs[name] for name in SMALL])


def test_a_small_slot_of_the_wrong_shape_is_refused_before_anything_changes():
    train(optimizer := Factored(weights(*SHAPES)), steps=3)
    saved = through_file(optimizer.state_dict())
    saved["state"][2]["rows"] = optimizer.state[params_of(optimizer)[2]]["rows"] = torch.ones(4, 1)
    before = raw_snapshot(optimizer)
    for attempt in (optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)):
        with pytest.raises(ValueError, match="rows"):
            attempt()
    assert_identical(raw_snapshot(optimizer), before)


def test_a_failure_between_the_passes_changes_no_slot(monkeypatch):
    train(optimizer := Factored(weights(SHAPES[0])), steps=3)
    before = snapshot(optimizer)

    def forgetful(self, values, scalars):
        return {"rows": values["rows"].add_(1), "total": values["total"]}

    monkeypatch.setattr(FactoredRule, "between", forgetful)
    with pytest.raises(TypeError, match="must give 'columns'"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


class MeanRule(TwoPassRule):
    """Adds the gradient's sum times the step number, so one `between` serves many tensors."""

    slots = ()

    def first_pass(self, weight, grad, state):
        return {"sum": Sum(grad, Per.TENSOR)}

    def between(self, values, scalars):
        return {"move": values["sum"] * scalars["step"]}

    def update(self, weight, grad, state):
        return weight + state.computed("move", Per.TENSOR)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_tensors_that_share_a_launch_get_their_own_sums_and_scalars(backend):
    params = [torch.nn.Parameter(torch.zeros(size)) for size in (300, 500, 700)]
    optimizer = Factored(params, backend=backend)
    optimizer.rule_class = MeanRule
    for stepping in (params[:1], params[:2], params):
        for param in stepping:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert [param.unique().item() for param in params] == [300 * (1 + 2 + 3), 500 * (1 + 2), 700]


def _across_shards(folder):
    mesh = mesh_of(2, 2)
    cases = [
        ((33, 512), [Shard(0), Shard(1)]),
        ((33, 512), [Replicate(), Shard(0)]),
        ((1, 8192), [Shard(0), Replicate()]),  # two ranks hold no row
        ((3, 20, 256), [Shard(0), Shard(2)]),
    ]
    start = weights(*(shape for shape, _ in cases))

    def sharded_like(tensors, placements):
        parts = [spread(x, mesh, how) for x, how in zip(tensors, placements, strict=True)]
        model = torch.nn.ParameterList(parts)
        return model, Factored(model.parameters())

    (model, ours), truth = sharded_like(start, [how for _, how in cases]), FactoredInFloat64(start)
    for _ in range(3):
        step_alike(ours, steps=1)
        for param, expected in zip(model, params_of(truth), strict=True):
            expected.grad = whole(param.grad).double()
        truth.step()
    assert_follows(ours, truth, start, 0.03)

    dcp.save(get_optimizer_state_dict(model, ours), checkpoint_id=folder)
    other_model, resumed = sharded_like(whole(list(model)), [[Shard(0), Shard(0)]] * len(cases))
    dcp.load(loaded := get_optimizer_state_dict(other_model, resumed), checkpoint_id=folder)
    set_optimizer_state_dict(other_model, resumed, loaded)
    assert_identical(*(whole(x.state_dict()["state"]) for x in (resumed, ours)))


@ranks.on_the_cpu
def test_sums_are_over_all_shards_and_small_slots_reshard(tmp_path):
    ranks.run(4, _across_shards, tmp_path)

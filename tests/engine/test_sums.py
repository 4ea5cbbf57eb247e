"""Slots and means per row, column and tensor, through a rule that has them all."""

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

from lowbit.extend import Optimizer, Per, Rule, Slot, mean, rms, scalar, where

SMALL = {"rows": Per.ROW, "columns": Per.COLUMN, "total": Per.TENSOR}
SHAPES = [(33, 300), (3, 20, 130), (40, 16, 3, 3), (5, 7)]


class FactoredRule(Rule):
    """Momentum, divided by the root of a second moment that is factored as Adafactor's is."""

    slots = (Slot("momentum"), *(Slot(name, per=per) for name, per in SMALL.items()))

    def update(self, weight, grad, state):
        for name, per in SMALL.items():
            state[name] = 0.9 * state[name] + mean(grad * grad, per)
        state["momentum"] = 0.9 * state["momentum"] + grad
        second_moment = state["rows"] * state["columns"] / state["total"]
        return weight - scalar("lr") * state["momentum"] / second_moment.sqrt()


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
                "rows": squares.mean(-1, keepdim=True),
                "columns": squares.mean(-2, keepdim=True),
                "total": squares.mean().reshape(1),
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
    saved["state"][3]["rows"] = optimizer.state[params_of(optimizer)[3]]["rows"] = torch.ones(4, 1)
    before = raw_snapshot(optimizer)
    for attempt in (optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)):
        with pytest.raises(ValueError, match="rows"):
            attempt()
    assert_identical(raw_snapshot(optimizer), before)


def stepped_by(update, *shapes, slots=(), **options):
    """Zeros and their gradients, after one step of a rule with that `update`."""
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    optimizer = Factored(params, **options)
    optimizer.rule_class = type("Given", (Rule,), {"slots": slots, "update": staticmethod(update)})
    train(optimizer, steps=1)
    return [(param.detach(), param.grad.double()) for param in params]


def test_means_can_build_on_one_another_and_on_conditions():
    def update(weight, grad, state):
        centred = grad - mean(grad, Per.ROW)
        scaled = centred / rms(centred, Per.COLUMN)
        is_high = mean(grad, Per.ROW) > mean(mean(grad, Per.ROW), Per.COLUMN)
        return weight + where(is_high, scaled, 0.0) / rms(scaled * grad)

    for found, grad in stepped_by(update, *SHAPES, (300, 5), (2, 131, 130)):
        rows = grad.mean(-1, keepdim=True)
        scaled = (grad - rows) / (grad - rows).square().mean(-2, keepdim=True).sqrt()
        truth = scaled * (rows > rows.mean(-2, True)) / (scaled * grad).square().mean().sqrt()
        assert error(found, truth) < 1e-5


def test_a_vector_is_one_row():
    def update(weight, grad, state):
        return weight + mean(grad, Per.ROW) + 2.0 * mean(grad, Per.COLUMN)

    for found, grad in stepped_by(update, (300,), (1,), ()):
        assert error(found, grad.mean() + 2 * grad) < 1e-6


def test_a_slot_that_gets_values_of_the_wrong_extent_is_named():
    def update(weight, grad, state):
        state["rows"] = mean(grad, Per.COLUMN)
        return weight + grad

    with pytest.raises(TypeError, match="rows must be an expression of a float per row"):
        stepped_by(update, (5, 7), slots=(Slot("rows", per=Per.ROW),))


class MeanRule(Rule):
    """Adds the gradient's mean times the step number."""

    slots = (Slot("total", per=Per.TENSOR),)

    def update(self, weight, grad, state):
        state["total"] = state["total"] + mean(grad) * scalar("step")
        return weight + mean(grad) * scalar("step")


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_tensors_that_share_a_launch_get_their_own_sums_and_scalars(backend):
    params = [torch.nn.Parameter(torch.zeros(size)) for size in (300, 500, 700)]
    optimizer = Factored(params, backend=backend)
    optimizer.rule_class = MeanRule
    for stepping in (params[:1], params[:2], params):
        for param in stepping:
            param.grad = torch.full_like(param, len(param))
        optimizer.step()
    expected = [300 * (1 + 2 + 3), 500 * (1 + 2), 700]
    assert [param.unique().item() for param in params] == expected
    assert [optimizer.state[param]["total"].item() for param in params] == expected


def _across_shards(folder):
    mesh = mesh_of(2, 2)
    cases = [
        ((33, 512), [Shard(0), Shard(1)]),
        ((33, 512), [Replicate(), Shard(0)]),
        ((1, 8192), [Shard(0), Replicate()]),  # two ranks hold no row
        ((3, 20, 256), [Shard(0), Shard(2)]),
        ((3, 20, 256), [Shard(1), Shard(0)]),  # a kernel cannot see these rows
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

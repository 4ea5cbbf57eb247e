"""Random sequences of all that a program may do to an optimizer, beside torch.optim.

Each action either has torch's effect, or raises with nothing changed. Whatever is saved loads.
"""

import copy

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from table import (
    ANY_SHAPE,
    NATIVE,
    assert_identical,
    error,
    over,
    params_of,
    raw_snapshot,
    snapshot,
    through_file,
    train,
    twins,
    weights,
    with_rows,
)

pytestmark = pytest.mark.slow

SHAPES = [(16, 260), (1, 7)]


class Pair:
    """Ours and torch's, and the values that other code has put into the state."""

    def __init__(self, setup):
        self.setup, start = setup, weights(*SHAPES)
        self.ours, self.theirs = setup.ours(twins(start)), setup.torchs(twins(start))
        self.foreign = {}  # by the parameter's position
        self.saved = None

    def chosen(self, draw):
        i = draw(st.integers(0, len(params_of(self.ours)) - 1))
        return i, params_of(self.ours)[i], params_of(self.theirs)[i]

    def slots_of(self, twin):
        state = self.theirs.state.get(twin, {})
        return [key for key, x in state.items() if key != "step" and torch.is_tensor(x)]

    def step(self, draw):
        for param, twin in zip(params_of(self.ours), params_of(self.theirs), strict=True):
            twin.data.copy_(param)
        starts = twins(params_of(self.ours))
        train(self.ours, self.theirs, steps=draw(st.integers(1, 2)))
        for found, truth, start in zip(
            params_of(self.ours), params_of(self.theirs), starts, strict=True
        ):
            assert error(found, truth, start) < max(3 * self.setup.tolerance, 1e-4)

    def assign(self, draw):
        _, param, twin = self.chosen(draw)
        slots, factor = self.slots_of(twin), draw(st.sampled_from([0.0, 0.5, 2.0]))
        # A slot by itself keeps its sign and size, so that no divisor is lost and steps stay sane.
        with self.setup.showing_torchs_keys(self.ours):
            for name in slots if not factor or not slots else [draw(st.sampled_from(slots))]:
                values = self.theirs.state[twin][name] * factor
                self.theirs.state[twin][name] = values
                is_flattened = values.dim() == 1 and self.setup.row.translates_state
                values = values.view_as(param) if is_flattened else values
                self.ours.state[param][name] = values.to(param.dtype, copy=True)

    def assign_wrongly(self, draw):
        _, param, twin = self.chosen(draw)
        if not (slots := self.slots_of(twin)):
            return
        self.ours.state_dict()  # earlier assignments take effect here, and not at the error
        if self.setup.row.state_follows_weight:  # or for this one, at a step
            self.step(draw)
        state, name = self.ours.state[param], draw(st.sampled_from(slots))
        good = dict(state)
        state[name] = draw(
            st.sampled_from([torch.zeros(5), "text", torch.zeros_like(param).long()])
        )
        before = raw_snapshot(self.ours)
        action = draw(st.sampled_from([lambda x: train(x, steps=1), type(self.ours).state_dict]))
        with pytest.raises(ValueError, match=f"bad state for parameter.*'{name}'"):
            action(self.ours)
        assert_identical(raw_snapshot(self.ours), before)
        state.clear()
        state.update(good)

    def add_foreign_key(self, draw):
        i, param, _ = self.chosen(draw)
        own = [slot.name for slot in self.ours.slots]
        keys = [key for key in ("z", "p0", "state1", 0) if key not in own]
        values = {draw(st.sampled_from(keys)): torch.randn(2)}
        self.ours.state[param].update(copy.deepcopy(values))
        self.foreign[i] = self.foreign.get(i, {}) | values

    def clear(self, draw):
        i, param, twin = self.chosen(draw)
        if draw(st.booleans()):
            self.ours.state.clear(), self.theirs.state.clear(), self.foreign.clear()
        else:
            self.ours.state[param].clear(), self.theirs.state[twin].clear()
            self.foreign.pop(i, None)

    def add_group(self, draw):
        [new] = weights(draw(st.sampled_from(SHAPES)))
        self.theirs.add_param_group({"params": twins([new])})
        add = self.ours.add_param_group if draw(st.booleans()) else self.ours.param_groups.append
        add({"params": [new]})

    def prune_in_dense_state(self, draw):
        i, param, twin = self.chosen(draw)
        rows = torch.randint(len(param), (draw(st.sampled_from([3, 16, 20])),))
        with self.ours.dense_state(*[param] * draw(st.booleans())):
            for optimizer, old in ((self.ours, param), (self.theirs, twin)):
                new, state = torch.nn.Parameter(old.detach()[rows]), optimizer.state.pop(old, {})
                for group in optimizer.param_groups:
                    group["params"] = [new if x is old else x for x in group["params"]]
                slots = {key: state[key] for key in state.keys() - self.foreign.get(i, {}).keys()}
                optimizer.state[new] = state | with_rows(slots, old, rows)

    def save(self, draw):
        self.saved = through_file(self.ours.state_dict()), through_file(self.theirs.state_dict())
        self.saved_with = copy.deepcopy(self.foreign), self.layout()
        groups = [{"params": twins(group["params"])} for group in self.ours.param_groups]
        fresh = self.setup.ours(groups)
        fresh.load_state_dict(self.saved[0])
        assert_identical(snapshot(fresh), snapshot(self.ours))

    def load(self, draw):
        if self.saved is None:
            return
        foreign, layout = self.saved_with
        shapes = [shape for group in layout for shape in group]
        with_state = [i for i, state in self.saved[1]["state"].items() if state]
        params = params_of(self.ours)
        if len(layout) == len(self.layout()) and all(
            params[i].shape == shapes[i] for i in with_state
        ):
            self.ours.load_state_dict(self.saved[0])
            self.theirs.load_state_dict(copy.deepcopy(self.saved[1]))
            self.foreign = copy.deepcopy(foreign)
            return
        before = snapshot(self.ours)
        with pytest.raises(ValueError, match=r"parameter groups|shape"):
            self.ours.load_state_dict(self.saved[0])
        assert_identical(snapshot(self.ours), before)

    def layout(self):
        return [[param.shape for param in group["params"]] for group in self.ours.param_groups]

    def assert_foreign_keys_are_kept(self):
        for i, values in self.foreign.items():
            state = self.ours.state[params_of(self.ours)[i]]
            assert_identical({key: state[key] for key in values}, values)


ACTIONS = [Pair.step, Pair.assign, Pair.assign_wrongly, Pair.add_foreign_key, Pair.clear]
ACTIONS += [Pair.add_group, Pair.prune_in_dense_state, Pair.save, Pair.load, Pair.step]


# Centered RMSprop is left out: its slots are tied to each other, so not every value can be
# assigned. torch's Adagrad cannot be cleared.
@over(
    [name for name in ANY_SHAPE if name not in ("rmsprop", "adagrad")],
    ["auto8", "affine4", "dynamic", "fp32"],
    NATIVE,
)
@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_every_sequence_follows_torch_or_raises_with_nothing_changed(setup, data):
    torch.manual_seed(0)
    pair = Pair(setup)
    drawn = data.draw(st.lists(st.sampled_from(ACTIONS), min_size=6, max_size=16))
    for action in [*drawn, Pair.save, Pair.step]:
        action(pair, data.draw)
        pair.assert_foreign_keys_are_kept()

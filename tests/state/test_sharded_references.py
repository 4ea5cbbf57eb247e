"""The optimizers with rows, columns, offsets and totals, under FSDP2 and other shardings."""

import pytest
import ranks
import torch.distributed.checkpoint as dcp
from sharded import Tensors, mesh_of, spread, step_alike, under_fsdp, whole
from table import TWO_BITS, Setup, assert_identical, error, having, params_of, twins
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard

pytestmark = pytest.mark.slow


def assert_close_runs(sharded, single, start, bound):
    for found, expected, first in zip(params_of(sharded), params_of(single), start, strict=True):
        assert error(whole(found), expected, first.detach()) < bound, found.shape


def _each_follows_one_process_and_reshards(folder):
    names = dict.fromkeys([*having(coupled_by="means"), *having(translates_state=True)])
    setups = [Setup(name, "auto8", "cpu") for name in names]
    for setup in [*setups, *(Setup(x, TWO_BITS, "cpu") for x in having(takes_2_bits=True))]:
        name, bound = str(setup), 0.1 if setup.bits == 2 else 0.01
        plain = Tensors([(37, 384), (2, 4096), (40, 16, 3, 3), (130,)])
        start, model = twins(plain.parameters()), under_fsdp(plain)
        sharded, single = setup.ours(model.parameters()), setup.ours(plain.parameters())
        step_alike(sharded, single, steps=4)
        assert_close_runs(sharded, single, start, bound)

        dcp.save(get_optimizer_state_dict(model, sharded), checkpoint_id=folder / name)
        other, cuts = Tensors([]), (1, 0, 0, 0)  # the first is now cut between its columns
        for param, dim in zip(whole(params_of(sharded)), cuts, strict=True):
            other.tensors.append(spread(param, mesh_of(), [Shard(dim)]))
        resumed = setup.as_built(other.parameters())
        dcp.load(loaded := get_optimizer_state_dict(other, resumed), checkpoint_id=folder / name)
        set_optimizer_state_dict(other, resumed, loaded)
        assert_identical(*(whole(x.state_dict()["state"]) for x in (resumed, sharded)))
        step_alike(resumed, single, steps=2)
        if hasattr(single, "eval"):
            resumed.eval(), single.eval()
        assert_close_runs(resumed, single, start, bound)

        dense = whole(resumed.dense_state_dict())
        for key, expected in single.dense_state_dict()["state"][0].items():
            assert error(dense["state"][0][key].view(expected.shape), expected) < 5 * bound, key
        sharded.load_state_dict(dense)
        again = whole(sharded.dense_state_dict())["state"][0]
        for key, expected in dense["state"][0].items():
            assert error(again[key], expected) < 5 * bound, key


@ranks.on_the_cpu
def test_each_follows_one_process_and_reshards(tmp_path):
    ranks.run(3, _each_follows_one_process_and_reshards, tmp_path)

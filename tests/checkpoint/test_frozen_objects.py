"""Pickled objects and a distributed checkpoint, as a release wrote them. They must always open.

A pickle names the modules of its classes, so these files show when a moved module breaks one. They
are never rewritten. `PYTHONPATH=tests python tests/checkpoint/test_frozen_objects.py` writes the
set for the installed version, or what it lacks. Beside each object is what that version computed
from it.
"""

import copy
import os
from importlib import metadata
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from releases import unlimited_elements
from sharded import Tensors, spread, step_alike, under_fsdp, whole
from table import assert_identical, error, needs_llvm, params_of, ready, train, weights
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import lowbit
from lowbit.compat import bitsandbytes as bnb
from lowbit.compat.transformers import Adafactor
from lowbit.optim import catalogue

pytestmark = needs_llvm

FOLDER = Path(__file__).parents[1] / "frozen"
SHAPE = (2, 133)
SHARDED_SHAPES = [(5, 133), (7,)]


def frozen(pattern):
    paths = sorted(FOLDER.glob(f"release-*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


def movements(optimizer, gradients):
    """How far one step moves each master weight. Gradients and results are whole tensors."""
    params = params_of(optimizer)
    before = whole([optimizer.master_weight(param) for param in params])
    for param, grad in zip(params, gradients, strict=True):
        sharded = isinstance(param, DTensor)
        param.grad = spread(grad, param.device_mesh, param.placements) if sharded else grad
    optimizer.step()
    after = whole([optimizer.master_weight(param) for param in params])
    return [new - old for old, new in zip(before, after, strict=True)]


def assert_goes_on_as_recorded(optimizer, record):
    decoded = whole(list(optimizer.dense_state_dict()["state"].values()))
    torch.testing.assert_close(decoded, record["dense"], rtol=1e-6, atol=1e-9)
    masters = whole([optimizer.master_weight(param) for param in params_of(optimizer)])
    assert_identical(masters, record["masters"])
    # Rounding noise may change between releases. It reaches the weight through the rounding of
    # a residual, and through 4-bit compensation, which moves it as far as the step itself does.
    # Muon orthogonalises in bf16, which processors round differently.
    is_coarse = params_of(optimizer)[0].itemsize == 2 or isinstance(optimizer, lowbit.Muon)
    bound = 0.05 if is_coarse else 1e-3
    if optimizer.param_groups[0]["bits"] == 4:
        optimizer.param_groups[0]["rounding"] = "stochastic"
    found = movements(optimizer, record["gradients"])
    recorded = (record[key] for key in ("dense", "gradients", "movements"))
    for moved, dense, gradient, truth in zip(found, *recorded, strict=True):
        kept = unlimited_elements(optimizer.param_groups[0], dense, gradient, truth)
        assert error(moved[kept], truth[kept]) < bound


def test_every_releases_files_are_all_there():
    counts = {folder.name: len(list(folder.iterdir())) for folder in FOLDER.glob("release-*")}
    assert counts == {"release-0.1.0": 16, "release-0.2.0": 23, "release-0.3.0": 24}
    assert f"release-{metadata.version('lowbit')}" in counts


def test_every_optimizer_has_a_frozen_pickle():
    paths = FOLDER.glob(f"release-{metadata.version('lowbit')}/optimizer-*.pickle")
    kinds = {type(torch.load(path, weights_only=False)["optimizer"]) for path in paths}
    assert kinds >= set(catalogue.OPTIMIZERS.values())


@frozen("optimizer-*.pickle")
def test_a_pickled_optimizer_opens_and_steps(path):
    record = torch.load(path, weights_only=False)
    optimizer = record["optimizer"]
    assert type(optimizer).__name__ == record["class"]
    keys = [list(state) for state in optimizer.state.values()]
    assert_goes_on_as_recorded(copy.deepcopy(optimizer), record)
    train(optimizer, steps=2)
    assert [list(state) for state in optimizer.state.values()] == keys
    optimizer.load_state_dict(optimizer.state_dict())


@frozen("others.pickle")
def test_the_other_pickled_objects_open(path):
    record = torch.load(path, weights_only=False)
    for packed, values in record["quantized"]:
        torch.testing.assert_close(packed.dequantize(), values, rtol=1e-6, atol=1e-9)
    report, contents = record["report"]
    assert {key: report.to_dict()[key] for key in contents} == contents
    assert "8-bit" in repr(report)
    for layer in record["embeddings"]:
        train(optimizer := lowbit.AdamW([layer.weight], min_size=0), steps=1)
        assert "exp_avg" in optimizer.state[layer.weight]  # it still asks for 32 bits


def sharded_run(shard):
    model = Tensors(SHARDED_SHAPES, torch.bfloat16)
    model = under_fsdp(model) if shard else model
    optimizer = lowbit.AdamW(model.parameters(), min_size=64, master_bits=32)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    return model, optimizer, state


def _resume(path, shard):
    model, optimizer, state = sharded_run(shard)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_goes_on_as_recorded(optimizer, torch.load(path / "record", weights_only=True))


@ranks.on_the_cpu
@frozen("distributed")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_two_ranks_opens_and_steps_on_three_or_none(path):
    ranks.run(3, _resume, path, True)
    _resume(path, False)


def record_of(optimizer):
    """This takes a step, so the optimizer must have been copied or saved first."""
    params = params_of(optimizer)
    record = {
        "dense": whole(list(optimizer.dense_state_dict()["state"].values())),
        "masters": whole([optimizer.master_weight(param) for param in params]),
        "gradients": [torch.randn(param.shape, dtype=param.dtype) for param in params],
    }
    if optimizer.param_groups[0]["bits"] == 4:
        optimizer.param_groups[0]["rounding"] = "stochastic"
    return record | {"movements": movements(optimizer, record["gradients"])}


def write_pickles(folder):
    torch.manual_seed(0)
    codebook = lowbit.fit_codebook(torch.randn(64, 128), 4)
    makers = {
        "8-bit": lambda: lowbit.AdamW(weights(SHAPE), min_size=0),
        "4-bit": lambda: lowbit.AdamW(weights(SHAPE), min_size=0, bits=4),
        "paper": lambda: lowbit.Adam(weights(SHAPE), min_size=0, scheme="dynamic"),
        "codebook": lambda: lowbit.SGD(
            weights(SHAPE), momentum=0.9, min_size=0, bits=4, scheme=codebook
        ),
        "master": lambda: lowbit.AdamW(
            weights(SHAPE, dtype=torch.bfloat16), min_size=0, master_bits=24
        ),
        "compat": lambda: bnb.optim.AdamW8bit(weights(SHAPE), min_8bit_size=0),
        "compat-lamb": lambda: bnb.optim.LAMB(weights(SHAPE)),
        "factored": lambda: lowbit.AdamW(weights(SHAPE), min_size=0, factored=True),
        "adafactor": lambda: lowbit.Adafactor(weights(SHAPE)),
        "compat-adafactor": lambda: Adafactor(weights(SHAPE), beta1=0.9, min_size=0),
        "came": lambda: lowbit.CAME(weights(SHAPE), 1e-3, min_size=0),
        "prodigy": lambda: lowbit.Prodigy(weights(SHAPE), d0=1e-3, min_size=0),
        "schedule-free": lambda: ready(lowbit.AdamWScheduleFree(weights(SHAPE), min_size=0)),
        "adagrad": lambda: lowbit.Adagrad(weights(SHAPE), lr_decay=0.1, min_size=0),
        "rmsprop": lambda: lowbit.RMSprop(weights(SHAPE), momentum=0.9, centered=True, min_size=0),
        "lion": lambda: lowbit.Lion(weights(SHAPE), min_size=0),
        "ademamix": lambda: lowbit.AdEMAMix(weights(SHAPE), t_alpha=9, t_beta3=9, min_size=0),
        "lamb": lambda: lowbit.LAMB(weights(SHAPE), lr=0.1, min_size=0),
        "lars": lambda: lowbit.LARS(weights(SHAPE), lr=10.0, min_size=0),
        "muon": lambda: lowbit.Muon(
            [{"params": weights(SHAPE)}, {"params": weights((7,)), "use_muon": False}], min_size=0
        ),
    }
    for name, make in makers.items():
        if not (path := folder / f"optimizer-{name}.pickle").exists():
            write_optimizer(path, make())
    if not (path := folder / "others.pickle").exists():
        write_others(path, codebook)


def write_optimizer(path, optimizer):
    train(optimizer)
    optimizer.zero_grad()
    record = {"optimizer": copy.deepcopy(optimizer), "class": type(optimizer).__name__}
    torch.save(record | record_of(optimizer), path)


def write_others(path, codebook):
    values, report = torch.randn(SHAPE), lowbit.memory_report(torch.nn.Linear(64, 64))
    packed = [lowbit.quantize(values), lowbit.quantize(values, 4, codebook)]
    others = {
        "quantized": [(x, x.dequantize()) for x in packed],
        "report": (report, report.to_dict()),
        "embeddings": [lowbit.nn.StableEmbedding(4, 8), bnb.nn.Embedding(4, 8)],
    }
    torch.save(others, path)


def _write_distributed(folder):
    os.chdir(folder)  # the checkpoint's metadata holds the path that it was saved under
    model, optimizer, _ = sharded_run(True)
    step_alike(optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id="distributed")
    record = record_of(optimizer)
    if torch.distributed.get_rank() == 0:
        torch.save(record, Path("distributed") / "record")


if __name__ == "__main__":
    (target := FOLDER / f"release-{metadata.version('lowbit')}").mkdir(exist_ok=True)
    write_pickles(target)
    if not (target / "distributed").exists():
        ranks.run(2, _write_distributed, target)

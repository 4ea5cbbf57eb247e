"""A Trainer's checkpoint with 8-bit weights, as a release wrote it. It must always resume.

It is never rewritten. `PYTHONPATH=tests python tests/integrations/test_frozen_trainer.py` writes
one for the installed version, if there is none. Its file "record" has what that version held when
it saved, and how its run went on.
"""

import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from int8 import grid_of
from table import assert_identical, needs_llvm
from tiny import tiny_trainer

import lowbit
from lowbit.integrations.transformers import attach
from lowbit.state.int8.tensor import Int8Weight

transformers = pytest.importorskip("transformers")
pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:torch")]

FOLDER = Path(__file__).parents[1] / "frozen"
SAVED_STEP = 3


def joined(tensors):
    """One tensor makes a smaller file than many do."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def values_of(params):
    return joined(x.decoded(torch.float32) if isinstance(x, Int8Weight) else x for x in params)


def run(folder, checkpoint=None):
    """Train for six steps, or resume. Gives the model, and a record of the run."""
    record = {}

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **others):
            if state.global_step == SAVED_STEP:
                states = optimizer.optimizer.dense_state_dict()["state"].values()
                for key in ("step", "exp_avg", "exp_avg_sq"):
                    record[key] = joined(x[key] for x in states)
                record["weights"] = values_of(model.parameters())

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    lowbit.quantize_weights(model := transformers.LlamaForCausalLM(config), min_size=0)
    arguments = {"max_steps": 6, "save_steps": SAVED_STEP, "learning_rate": 4e-3}
    trainer = tiny_trainer(folder, model=model, **arguments)
    attach(trainer, min_size=64)
    trainer.add_callback(Recorder())
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return model, record | {"losses": losses, "last weights": values_of(model.parameters())}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/trainer")), ids=lambda x: x.parent.name)
@pytest.mark.filterwarnings("ignore:an 8-bit weight's momentum still holds")
def test_trainer_resumes_a_releases_checkpoint_with_8_bit_weights(path, tmp_path):
    record = torch.load(path / "record", weights_only=True)
    model, found = run(tmp_path, str(path))
    assert_identical(found["step"], record["step"])
    for key in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(found[key], record[key], rtol=1e-6, atol=0)
    assert found["losses"] == pytest.approx(record["losses"], abs=2e-3)

    # Rounding noise is no part of a format, so the last weights agree only to about a grid step.
    params = list(model.parameters())
    assert [isinstance(x, Int8Weight) for x in params] == [x.dim() == 2 for x in params]
    ends = found["last weights"], record["last weights"], record["weights"]
    pieces = torch.stack(ends).split([param.numel() for param in params], 1)
    for param, (last, truth, first) in zip(params, pieces, strict=True):
        # A plain weight's gradients differ too, since they come through the 8-bit ones.
        unit = grid_of(param).flatten() if param.dim() == 2 else 1e-4
        distance, moved = (((x - truth) / unit).square().mean().sqrt() for x in (last, first))
        assert distance < 2 < moved / 2


if __name__ == "__main__":
    target = FOLDER.resolve() / f"release-{metadata.version('lowbit')}" / "trainer"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the checkpoint holds the path that it was saved under
        _, written = run("run")
        shutil.copytree(f"run/checkpoint-{SAVED_STEP}", target)
    torch.save(written, target / "record")

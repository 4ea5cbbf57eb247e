"""Trainer, Accelerate, PEFT and Lightning, on the real packages: the examples."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from table import assert_identical, is_quantized, needs_llvm, params_of, snapshot, weights

import lowbit
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import trainer_optimizer

pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch|peft)")]


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def assert_trained_alike(ours, theirs, start):
    (loss, wrapper), (truth, _) = ours, theirs
    assert is_quantized(unwrapped(wrapper), params_of(wrapper)[0])
    assert truth < start / 2
    assert loss == pytest.approx(truth, rel=0.03)


def test_trainer_resumes_to_the_bit_and_the_example_prints_the_saving(tmp_path, capsys):
    main = example("finetune", "transformers")["main"]
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=384, n_positions=64)
    for part in (GPT2LMHeadModel(config), ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (text := tmp_path / "text").write_text(" ".join(map(str, range(500))))

    def run(output, steps):
        paths = [text, "--model", tmp_path / "model", "--output", tmp_path / output]
        return unwrapped(main([*map(str, paths), "--steps", str(steps)]).optimizer)

    straight, _, resumed = run("straight", 9), run("stopped", 4), run("stopped", 9)
    assert_identical(snapshot(resumed), snapshot(straight))
    assert is_quantized(resumed, params_of(resumed)[0])
    printed = capsys.readouterr().out
    assert "Resuming from" in printed
    assert "0.2 MB in place of 0.6 MB" in printed


def test_trainer_gets_the_arguments_hyperparameters(tmp_path):
    transformers = pytest.importorskip("transformers")
    given = {"learning_rate": 0.2, "adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 0.01}
    args = transformers.TrainingArguments(tmp_path, weight_decay=0.3, **given)
    chosen = trainer_optimizer(args, bits=4)
    trainer = transformers.Trainer(torch.nn.Linear(4, 4), args, optimizer_cls_and_kwargs=chosen)
    keys = ("lr", "betas", "eps", "bits", "weight_decay")
    found = [[group[key] for key in keys] for group in trainer.create_optimizer().param_groups]
    assert found == [[0.2, (0.5, 0.6), 0.01, 4, decay] for decay in (0.3, 0.0)]
    with pytest.raises(TypeError, match="weight_decay comes from the TrainingArguments"):
        trainer_optimizer(args, weight_decay=0.1)
    with pytest.raises(ValueError, match="bits must be"):
        trainer_optimizer(args, bits=7)


def test_accelerate_trains_to_torchs_loss():
    train = example("with_accelerate")["train"]
    assert_trained_alike(train(), train(torch.optim.AdamW), start=1)


def test_accelerate_sees_a_step_that_the_scaler_skips_and_resumes(tmp_path):
    from accelerate import Accelerator

    accelerator, [param] = Accelerator(), weights((64, 128))
    accelerator.scaler = torch.amp.GradScaler("cpu")  # what fp16 gets on a GPU
    optimizer = accelerator.prepare(lowbit.AdamW([param]))
    monitor, skipped = lowbit.Monitor(optimizer, torch.nn.ParameterList([param])), []
    for size in (1.0, math.inf, 1.0):
        accelerator.backward((param * size).sum())
        optimizer.step(), optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert (skipped, monitor.layers()["0"].steps) == ([False, True, False], 2)
    accelerator.save_state(tmp_path)
    before = snapshot(optimizer)
    optimizer.state.clear()
    accelerator.load_state(tmp_path)
    assert_identical(snapshot(optimizer), before)


def test_lora_trains_to_torchs_loss(tmp_path):
    train = example("with_lora", "peft")["train"]
    assert_trained_alike(
        train(tmp_path), train(tmp_path, lambda args: None), start=2 * math.log(50)
    )


def test_lightning_trains_to_torchs_loss_and_resumes_to_the_bit(tmp_path):
    train = example("with_lightning", "lightning")["train"]
    trainers = train(), train(torch.optim.AdamW)
    assert_trained_alike(*((x.lightning_module.loss.item(), *x.optimizers) for x in trainers), 1)
    train(epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    [resumed] = train(checkpoint=tmp_path / "half.ckpt").optimizers
    assert_identical(snapshot(resumed), snapshot(*trainers[0].optimizers))

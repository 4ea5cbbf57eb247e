"""Trainer, Accelerate, PEFT and Lightning, on the real packages: examples, and gradient modes."""

import importlib
import math
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from table import assert_identical, is_quantized, needs_llvm, params_of, snapshot, weights
from torch import nn

import lowbit
from lowbit.engine.frameworks import unwrapped
from lowbit.integrations.transformers import trainer_optimizer

pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch|peft)")]


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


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


modes = pytest.mark.parametrize("mode", [lowbit.step_in_backward, lowbit.quantize_gradients])


class Slope(nn.Module):
    """The gradient is 2 in each of four elements, whatever the batch, so its norm is 4."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, labels=None):
        return {"loss": 2 * self.weight.sum()}


def step_with_trainer(model, optimizer, limit, folder, kind=None, **arguments):
    transformers = pytest.importorskip("transformers")
    arguments |= {"max_steps": 1, "lr_scheduler_type": "constant", "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, max_grad_norm=limit, **arguments)
    data = [{"labels": 0}] * 16
    trainer = (kind or transformers.Trainer)(
        model, args, train_dataset=data, optimizers=(optimizer, None)
    )
    trainer.train()
    return trainer


def step_with_trainer_subclass(model, optimizer, limit, folder):
    class BackwardOnAnotherThread(pytest.importorskip("transformers").Trainer):
        """On a GPU, autograd calls the hooks on a thread that has no trainer on its stack."""

        def training_step(self, model, *_):
            loss = model()["loss"]
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loss.backward).result()
            return loss.detach()

    return step_with_trainer(model, optimizer, limit, folder, BackwardOnAnotherThread)


def step_with_lightning(model, optimizer, limit, folder, package="lightning.pytorch", **more):
    pytest.importorskip("lightning")
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model()["loss"]

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        max_steps=1, devices=1, gradient_clip_val=limit or None, **quiet, **more
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.zeros(2)))
    return trainer


def step_with_pytorch_lightning(*arguments):
    return step_with_lightning(*arguments, package="pytorch_lightning")


trainers = pytest.mark.parametrize(
    "step_with",
    [
        step_with_trainer,
        step_with_trainer_subclass,
        step_with_lightning,
        step_with_pytorch_lightning,
    ],
)


@modes
@trainers
def test_a_trainer_that_clips_raises_before_any_weight_changes(mode, step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0)
    mode(optimizer)
    model()["loss"].backward()  # an earlier step without the trainer must not hide it
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"clip nothing.*optimizer max_grad_norm=0\.5"):
        step_with(model, optimizer, 0.5, tmp_path)
    assert model.weight.tolist() == [-2.0] * 4


def test_lightnings_clipping_by_value_raises_even_with_a_limit_on_the_norm(tmp_path):
    model = Slope()
    lowbit.quantize_gradients(optimizer := lowbit.SGD(model.parameters(), max_grad_norm=0.5))
    with pytest.raises(RuntimeError, match="clipping by value"):
        step_with_lightning(model, optimizer, 0.5, tmp_path, gradient_clip_algorithm="value")


@modes
@trainers
def test_a_trainer_that_does_not_clip_trains_in_a_gradient_mode(mode, step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0)
    mode(optimizer)
    step_with(model, optimizer, 0.0, tmp_path)
    assert model.weight.tolist() == [-2.0] * 4


@trainers
def test_the_optimizers_own_limit_clips_as_the_trainer_does_with_torch(step_with, tmp_path):
    ours, theirs = Slope(), Slope()
    optimizer = lowbit.SGD(ours.parameters(), lr=1.0, max_grad_norm=0.5)
    lowbit.quantize_gradients(optimizer)
    step_with(ours, optimizer, 0.5, tmp_path)
    step_with(theirs, torch.optim.SGD(theirs.parameters(), lr=1.0), 0.5, tmp_path)
    torch.testing.assert_close(ours.weight, theirs.weight)


@modes
@trainers
def test_a_trainer_that_clips_for_another_optimizer_does_not_raise(mode, step_with, tmp_path):
    model, side = Slope(), nn.Parameter(torch.zeros(1))
    model.register_forward_hook(lambda _, inputs, output: {"loss": output["loss"] + side.sum()})
    ours = lowbit.SGD([side], lr=1.0)
    mode(ours)
    step_with(model, lowbit.SGD(model.parameters(), lr=1.0), 0.5, tmp_path)
    ours.step()
    assert side.item() == -1
    assert model.weight.tolist() == pytest.approx([-0.25] * 4)


@trainers
def test_a_trainer_that_has_finished_does_not_raise(step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0)
    trainer = step_with(model, optimizer, 0.5, tmp_path)
    optimizer.zero_grad()
    with lowbit.step_in_backward(optimizer):
        model()["loss"].backward()
    assert model.weight.tolist() == pytest.approx([-2.25] * 4)
    del trainer  # it was alive until here


def test_accumulating_what_trainer_averages_only_at_the_end_raises(tmp_path):
    """Trainer leaves this mark, with its hook, on adapters of a model that is sharded already."""
    model = Slope()
    model.weight._replicated_grad_hook_registered = True
    optimizer = lowbit.SGD(model.parameters(), lr=1.0)
    lowbit.quantize_gradients(optimizer)
    with pytest.raises(RuntimeError, match="Set gradient_accumulation_steps=1"):
        step_with_trainer(model, optimizer, 0.0, tmp_path, gradient_accumulation_steps=2)
    step_with_trainer(model, optimizer, 0.0, tmp_path)
    assert model.weight.tolist() == [-2.0] * 4


@modes
@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_a_gradient_mode_takes_a_frameworks_wrapper(mode, framework):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0)
    if framework == "accelerate":
        wrapper = pytest.importorskip("accelerate").Accelerator().prepare(optimizer)
    else:
        wrapper = pytest.importorskip("lightning").Fabric(devices=1).setup_optimizers(optimizer)
    assert wrapper.defaults is optimizer.defaults
    with mode(wrapper):
        for _ in range(2):
            model()["loss"].backward()
            assert model.weight.grad is None
            wrapper.step(), wrapper.zero_grad()
    assert model.weight.tolist() == [-4.0] * 4

"""The gradient modes under Hugging Face's and Lightning's trainers, on the real packages."""

import importlib
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import ranks
import torch
from table import error, needs_llvm
from torch import nn

import lowbit
from lowbit.integrations.transformers import attach

pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch|peft)")]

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
    arguments |= {"logging_steps": 1, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(folder, max_grad_norm=limit, **arguments)
    data = [{"labels": 0}] * 16
    trainer = (kind or transformers.Trainer)(
        model, args, train_dataset=data, optimizers=(optimizer, None)
    )
    if isinstance(optimizer, dict):
        trainer.optimizer = None
        attach(trainer, "SGD", **optimizer)
    trainer.train()
    return trainer


def step_attached(model, options, limit, folder, **arguments):
    return step_with_trainer(model, options, limit, folder, learning_rate=1.0, **arguments)


def step_patched(model, options, limit, folder, **arguments):
    with lowbit.patch(**options):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        return step_with_trainer(model, optimizer, limit, folder, **arguments)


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


def logged_norm(trainer):
    if hasattr(trainer, "callback_metrics"):
        return trainer.callback_metrics["grad_norm_before_clipping"].item()
    return trainer.state.log_history[0]["grad_norm"]


routes = pytest.mark.parametrize("step_with", [step_attached, step_patched])


@pytest.mark.parametrize("step_with", [step_with_lightning, step_with_pytorch_lightning])
def test_stepping_in_backward_refuses_lightnings_clipping_before_a_step(step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="backward")
    with pytest.raises(RuntimeError, match=r"=0\.5: the norm is known only after.*='quantized'"):
        step_with(model, optimizer, 0.5, tmp_path)
    assert not model.weight.any()


@routes
@pytest.mark.parametrize(
    ("limit", "count", "cause"), [(0.5, 1, r"max_grad_norm=0\.5"), (0.0, 2, "accumulation")]
)
def test_stepping_in_backward_refuses_trainers_arguments_before_a_step(
    step_with, limit, count, cause, tmp_path
):
    model, options = Slope(), {"gradients": "backward"}
    with pytest.raises(RuntimeError, match=f"{cause}.*='quantized'"):
        step_with(model, options, limit, tmp_path, gradient_accumulation_steps=count)
    assert not model.weight.any()


@pytest.mark.parametrize("step_with", [step_with_trainer, step_with_trainer_subclass])
def test_stepping_in_backward_warns_when_any_trainer_clips(step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="backward")
    with pytest.warns(UserWarning, match="clipping or scaling a gradient has no effect"):
        trainer = step_with(model, optimizer, 0.5, tmp_path)
    assert logged_norm(trainer) == pytest.approx(4)


@routes
@pytest.mark.parametrize(("own_limit", "moved"), [(2.0, -1.0), (math.inf, -0.25), (None, -0.25)])
def test_a_finite_limit_replaces_trainers_under_attach_and_patch(
    step_with, own_limit, moved, tmp_path
):
    model, options = Slope(), {"gradients": "quantized", "max_grad_norm": own_limit}
    trainer = step_with(model, options, 0.5, tmp_path)
    assert model.weight.tolist() == pytest.approx([moved] * 4)
    assert (logged_norm(trainer), trainer.args.max_grad_norm) == (pytest.approx(4), 0.5)


@trainers
@pytest.mark.parametrize(("own_limit", "moved"), [(0.1, -0.05), (2.0, -0.25), (math.inf, -0.25)])
def test_elsewhere_both_limits_act(step_with, own_limit, moved, tmp_path):
    model = Slope()
    options = {"gradients": "quantized", "max_grad_norm": own_limit}
    step_with(model, lowbit.SGD(model.parameters(), lr=1.0, **options), 0.5, tmp_path)
    assert model.weight.tolist() == pytest.approx([moved] * 4, rel=1e-5)


@trainers
def test_one_byte_gradients_get_the_trainers_limit_and_log_the_true_norm(step_with, tmp_path):
    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="quantized")
    trainer = step_with(model, optimizer, 0.5, tmp_path)
    assert model.weight.tolist() == pytest.approx([-0.25] * 4)
    assert logged_norm(trainer) == pytest.approx(4)
    model()["loss"].backward()  # the limit ends with the trainer's run
    optimizer.step()
    assert model.weight.tolist() == pytest.approx([-2.25] * 4)


@pytest.mark.parametrize("gradients", ["backward", "quantized"])
def test_trainer_logs_the_true_norm_where_it_does_not_clip(gradients, tmp_path):
    ours, theirs = Slope(), Slope()
    optimizer = lowbit.SGD(ours.parameters(), gradients=gradients)
    found = step_with_trainer(ours, optimizer, 0.0, tmp_path).state.log_history[0]
    expected = step_with_trainer(theirs, torch.optim.SGD(theirs.parameters()), 0.0, tmp_path)
    assert found.get("grad_norm") == pytest.approx(expected.state.log_history[0].get("grad_norm"))


def test_trainer_discards_the_batch_that_ran_out_of_memory(tmp_path):
    class OutOfMemoryOnce(pytest.importorskip("transformers").Trainer):
        has_failed = False

        def training_step(self, model, *_):
            (loss := model()["loss"] * (1 if self.has_failed else math.nan)).backward()
            if not self.has_failed:
                self.has_failed = True
                raise RuntimeError("CUDA out of memory.")
            return loss.detach()

    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="quantized")
    step_with_trainer(model, optimizer, 0.5, tmp_path, OutOfMemoryOnce, auto_find_batch_size=True)
    assert model.weight.tolist() == pytest.approx([-0.25] * 4)


def test_a_lightning_module_discards_a_batch_with_zero_grad(tmp_path):
    class Dropping(pytest.importorskip("lightning").Callback):
        def on_after_backward(self, trainer, module):
            module.zero_grad()

    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="quantized")
    step_with_lightning(model, optimizer, 0.5, tmp_path, callbacks=[Dropping()])
    assert model.weight.tolist() == [0.0] * 4


def test_a_lightning_modules_own_clipping_acts(tmp_path):
    class OwnClipping(pytest.importorskip("lightning").Callback):
        def setup(self, trainer, module, stage):
            module.configure_gradient_clipping = lambda *_, **__: module.model.weight.grad.div_(8)

    model = Slope()
    optimizer = lowbit.SGD(model.parameters(), lr=1.0, gradients="quantized")
    step_with_lightning(model, optimizer, 0.0, tmp_path, callbacks=[OwnClipping()])
    assert model.weight.tolist() == [-0.25] * 4


def test_lightnings_clipping_by_value_acts(tmp_path):
    model = Slope()
    lowbit.quantize_gradients(optimizer := lowbit.SGD(model.parameters(), lr=1.0))
    step_with_lightning(model, optimizer, 0.5, tmp_path, gradient_clip_algorithm="value")
    assert model.weight.tolist() == [-0.5] * 4


@pytest.mark.parametrize("how", ["clip_grad_norm_", "clip_grad_value_"])
def test_accelerates_clipping_acts_on_one_byte_sums_and_warns_in_backward(how):
    def step(kind, **options):
        accelerator = pytest.importorskip("accelerate").Accelerator()
        torch.manual_seed(0)
        model = nn.Linear(128, 64, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = kind(model.parameters(), lr=1.0, **options)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.backward(model(torch.randn(8, 128)).sum())
        getattr(accelerator, how)(model.parameters(), 0.5)
        optimizer.step()
        return model.weight

    assert error(step(lowbit.SGD, gradients="quantized"), step(torch.optim.SGD)) < 0.02
    with pytest.warns(UserWarning, match="has no effect"):
        step(lowbit.SGD, gradients="backward")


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


def accumulate_what_trainer_averages_by_a_hook():
    """Trainer gives that hook to adapters of a model that is sharded already."""
    from transformers import Trainer

    gradients, layer = torch.randn(2, 3, 64, 128), nn.Linear(128, 64, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = lowbit.SGD(layer.parameters(), lr=1.0, gradients="quantized")
    trainer = SimpleNamespace(accelerator=SimpleNamespace())
    Trainer._sync_replicated_trainable_parameters(trainer, layer)
    for count, gradient in enumerate(gradients[torch.distributed.get_rank()], 1):
        trainer.accelerator.sync_gradients = count == 3
        layer.weight.backward(gradient)
    optimizer.step()
    assert error(layer.weight, -gradients.sum(1).mean(0)) < 0.05
    torch.distributed.broadcast(first := layer.weight.detach().clone(), 0)
    assert torch.equal(layer.weight, first)


@ranks.on_the_cpu
def test_one_byte_sums_accumulate_what_trainer_averages_only_at_the_end():
    pytest.importorskip("transformers")
    ranks.run(2, accumulate_what_trainer_averages_by_a_hook)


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
            assert type(model.weight.grad) is not torch.Tensor
            wrapper.step(), wrapper.zero_grad()
    assert model.weight.tolist() == [-4.0] * 4

"""A trainer that builds a second optimizer for a model, or resumes with offloaded state."""

from functools import partial
from unittest import mock

import pytest
import torch
from table import DEVICE, assert_identical, needs_llvm, params_of, train, weights
from tiny import tiny_trainer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import lowbit
from lowbit.backends import staging
from lowbit.integrations.transformers import attach

pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")]

modes = pytest.mark.parametrize("mode", ["quantized", "backward"])


class Bowl(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -2.0, 3.0, 0.5]))

    def forward(self, labels=None):
        return {"loss": self.weight.square().sum()}


def find_lr_and_fit_three_times(kind, folder):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bowl, self.lr, self.built = Bowl(), 0.01, []

        def training_step(self, batch):
            return self.bowl()["loss"]

        def configure_optimizers(self):
            self.built.append(kind(self.parameters(), lr=self.lr))
            return self.built[-1]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "default_root_dir": folder, "accelerator": "cpu"}
    module, data = Module(), torch.utils.data.DataLoader(range(30))
    first = lightning.Trainer(max_steps=2, **quiet)
    lightning.tuner.Tuner(first).lr_find(module, data, max_lr=0.1, num_training=15)
    first.fit(module, data)
    first.fit_loop.epoch_loop.max_steps = 4
    first.fit(module, data)
    lightning.Trainer(max_steps=2, **quiet).fit(module, data)
    return module


@modes
def test_lightnings_lr_find_and_further_fits_end_as_with_torch(mode, tmp_path):
    ours = find_lr_and_fit_three_times(partial(lowbit.AdamW, gradients=mode), tmp_path)
    theirs = find_lr_and_fit_three_times(torch.optim.AdamW, tmp_path)
    assert len(ours.built) == 4
    assert ours.lr == pytest.approx(theirs.lr)
    assert (theirs.bowl.weight - Bowl().weight).abs().min() > 0.01
    torch.testing.assert_close(ours.bowl.weight, theirs.bowl.weight)


@modes
def test_a_second_trainer_ends_as_with_torch_and_the_first_then_raises(mode, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours, theirs, trainers = Bowl(), Bowl(), []
    for model in (theirs, ours):
        for lr in (0.1, 0.01):
            settings = {"learning_rate": lr, "max_grad_norm": 1.0 if mode == "quantized" else 0}
            settings |= {"max_steps": 2, "save_strategy": "no", "optim": "adamw_torch"}
            args = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
            trainers.append(transformers.Trainer(model, args, train_dataset=[{"labels": 0}] * 16))
            if model is ours:
                attach(trainers[-1], gradients=mode)
            trainers[-1].train()
    torch.testing.assert_close(ours.weight, theirs.weight)
    with pytest.raises(RuntimeError, match="another optimizer's"):
        trainers[-2].optimizer.optimizer.step()


class MetaAsGpu(TorchDispatchMode):
    """Tensors keep their values on the way to the meta device and back."""

    def __init__(self):
        super().__init__()
        self.on_gpu, self.most_bytes = WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not torch.ops.aten._to_copy.default:
            return function(*args, **kwargs)
        values = self.on_gpu.get(args[0].untyped_storage(), args[0])
        moved = function(values, **kwargs)
        if moved.is_meta:
            self.on_gpu[moved.untyped_storage()] = values.clone()
            self.most_bytes = max(self.most_bytes, sum(x.nbytes for x in self.on_gpu.values()))
        return moved


@pytest.fixture
def gpu(monkeypatch):
    if DEVICE != "cpu":
        pytest.skip("emulates a GPU on the CPU")
    monkeypatch.setattr(staging, "has_own_memory", lambda device: device.type == "meta")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return MetaAsGpu()


def saved_and_offloading(**options):
    """A checkpoint, and a new optimizer whose parameters are on the emulated GPU."""
    train(
        first := lowbit.AdamW(weights(*[(64, 128)] * 8, dtype=torch.bfloat16), **options), steps=1
    )
    params = [nn.Parameter(param.to("meta")) for param in params_of(first)]
    return first.state_dict(), lowbit.AdamW(params, offload=True, **options)


def tensors_in(optimizer):
    return [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]


@pytest.mark.parametrize("options", [{}, {"bits": 32}, {"factored": True, "master_bits": 24}])
def test_offloaded_state_stays_on_the_host_when_lightning_resumes(options, gpu):
    strategy = pytest.importorskip("lightning.pytorch.strategies").SingleDeviceStrategy("meta")
    saved, optimizer = saved_and_offloading(**options)
    strategy.optimizers = [optimizer]
    with gpu:
        strategy.load_optimizer_state_dict({"optimizer_states": [saved]})
    assert all(tensor.is_cpu for tensor in tensors_in(optimizer))
    assert gpu.most_bytes == max(tensor.nbytes for tensor in tensors_in(optimizer))
    assert_identical(optimizer.state_dict()["state"], saved["state"])


def test_new_values_from_the_device_replace_offloaded_state(gpu):
    saved, optimizer = saved_and_offloading(bits=32)
    optimizer.load_state_dict(saved)
    state = optimizer.state[params_of(optimizer)[0]]
    with gpu:
        state["exp_avg"] = torch.ones(64, 128).to("meta")
        assert state["exp_avg"].cpu().eq(1).all()


def test_state_that_is_not_offloaded_follows_lightning_to_the_device(gpu):
    strategy = pytest.importorskip("lightning.pytorch.strategies").SingleDeviceStrategy("meta")
    train(optimizer := lowbit.AdamW(weights((64, 128))), steps=1)
    strategy.optimizers = [optimizer]
    with gpu:
        strategy.load_optimizer_state_dict({"optimizer_states": [optimizer.state_dict()]})
    assert [x.is_meta for x in tensors_in(optimizer)] == [
        x.dim() > 0 for x in tensors_in(optimizer)
    ]


def test_the_manuals_way_to_resume_trainer_through_the_host(tmp_path):
    """With several GPUs, Trainer's own method gives `torch.load` its device as `map_location`."""

    class ThroughTheHost(pytest.importorskip("transformers").Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            parts = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            for name, part in parts.items() if checkpoint else ():
                part.load_state_dict(torch.load(f"{checkpoint}/{name}.pt", map_location="cpu"))

    attach(whole := tiny_trainer(tmp_path), offload=True)
    whole.train()
    attach(resumed := tiny_trainer(tmp_path, ThroughTheHost), offload=True)
    with mock.patch("torch.load", wraps=torch.load) as load:
        resumed.train(str(tmp_path / "checkpoint-2"))
    load.assert_any_call(f"{tmp_path}/checkpoint-2/optimizer.pt", map_location="cpu")
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())

"""lowbit as DeepSpeed's client optimizer. Run by `make test-deepspeed`."""

import functools
import os

import pytest
import ranks
import torch
import torch.distributed as dist
from table import assert_identical, error, is_quantized, params_of
from test_docs import EXAMPLES
from torch import nn

import lowbit
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import trainer_optimizer
from lowbit.memory import state_bytes

pytestmark = ranks.on_the_cpu

STAGES = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "2 with offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "3 with offload": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
}


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 301)]
    return nn.Sequential(nn.Embedding(50, 256), *layers)


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to build
    return deepspeed


def engine_for(make, zero, **config):
    model = network()
    config |= {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": zero | {"reduce_bucket_size": 10**6},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = make(lowbit.param_groups(model, 0.1, embedding_bits=32))
    engine, *_ = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)
    return engine, optimizer


def train(engine, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step * 9 + dist.get_rank())
        tokens = torch.randint(50, (8,), generator=generator)
        engine.backward(nn.functional.cross_entropy(engine(tokens).float(), tokens))
        engine.step()


def weights_of(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    return torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.module.parameters()])


def _follows_torch_and_resumes(zero, config, folder):
    (ours, optimizer), (theirs, plain) = (
        engine_for(kind, zero, gradient_clipping=1.0, **config)
        for kind in (lowbit.AdamW, torch.optim.AdamW)
    )
    start = weights_of(ours)
    train(ours, range(5)), train(theirs, range(5))
    assert error(weights_of(ours), weights_of(theirs), start) < 0.05
    assert state_bytes(optimizer) < 0.3 * state_bytes(plain)
    assert sum("exp_avg" in state for state in optimizer.state.values()) == 2  # table and biases

    ours.save_checkpoint(folder)
    resumed, _ = engine_for(lowbit.AdamW, zero, gradient_clipping=1.0, **config)
    resumed.load_checkpoint(folder)
    train(ours, range(5, 8)), train(resumed, range(5, 8))
    assert_identical(weights_of(resumed), weights_of(ours))


@pytest.mark.parametrize("stage", STAGES)
def test_zero_follows_torch_and_resumes(stage, tmp_path):
    ranks.run(2, _follows_torch_and_resumes, STAGES[stage], {}, tmp_path)


def test_zero_follows_torch_in_bf16(tmp_path):
    ranks.run(2, _follows_torch_and_resumes, STAGES["2"], {"bf16": {"enabled": True}}, tmp_path)


def in_backward(groups):
    lowbit.step_in_backward(optimizer := lowbit.AdamW(groups))
    return optimizer


def _refusals(zero):
    for make, message in [
        (lowbit.LAMB, "LAMB needs each tensor whole"),
        (functools.partial(lowbit.LARS, lr=0.1), "LARS needs each tensor whole"),
        (functools.partial(lowbit.AdamW, factored=True), "factored=True needs each tensor whole"),
        (lowbit.Adafactor, "Adafactor needs each tensor whole"),
        (lowbit.Prodigy, "sees only its own share"),
        (lowbit.Muon, "Muon needs each tensor whole"),
        (functools.partial(lowbit.AdamW, max_grad_norm=1.0), "gradient_clipping"),
        (in_backward, "cannot work with DeepSpeed"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            train(engine_for(make, zero)[0], [0])


@pytest.mark.parametrize("stage", ["1", "3"])
def test_what_needs_whole_tensors_or_all_gradients_is_refused(stage):
    ranks.run(2, _refusals, STAGES[stage])


def _prepared_by_accelerate(config, folder):
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = DeepSpeedPlugin(hf_ds_config=config | {"gradient_accumulation_steps": 1})
    accelerator, model = Accelerator(deepspeed_plugin=plugin), network()
    optimizer = lowbit.AdamW(model.parameters())
    train(accelerator.prepare(model, optimizer)[0], [0])
    return optimizer


def _trained_by_trainer(config, folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=50))
    args = TrainingArguments(folder, max_steps=1, deepspeed=config, save_strategy="no")
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
    chosen = trainer_optimizer(args)
    trainer = Trainer(model, args, train_dataset=data, optimizer_cls_and_kwargs=chosen)
    trainer.train()
    return unwrapped(trainer.optimizer)


def _offload_under_accelerate(launch, keeps_ours, folder):
    import_deepspeed()
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": STAGES["2 with offload"]}
    config |= {"zero_allow_untested_optimizer": True}
    if keeps_ours:
        optimizer = launch(config | {"zero_force_ds_cpu_optimizer": False}, folder)
        assert any(is_quantized(optimizer, param) for param in params_of(optimizer))
    else:
        with pytest.raises(RuntimeError, match='"zero_force_ds_cpu_optimizer": false'):
            launch(config, folder)


@pytest.mark.parametrize("keeps_ours", [False, True], ids=["defaults", "with the setting"])
@pytest.mark.parametrize("launch", [_prepared_by_accelerate, _trained_by_trainer])
def test_accelerate_never_swaps_our_optimizer_under_zero_offload(launch, keeps_ours, tmp_path):
    ranks.run(2, _offload_under_accelerate, launch, keeps_ours, tmp_path)


def _the_manuals_example():
    [code] = [code for code in EXAMPLES.values() if "deepspeed" in code]
    exec(code, scope := {"lowbit": lowbit, "deepspeed": import_deepspeed(), "model": network()})
    start = weights_of(scope["engine"])
    train(scope["engine"], [0])
    assert not torch.equal(weights_of(scope["engine"]), start)


def test_the_manuals_example_trains():
    ranks.run(2, _the_manuals_example)

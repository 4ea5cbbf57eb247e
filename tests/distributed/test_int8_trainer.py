"""8-bit weights under Trainer with FSDP2, which Accelerate is told to use on CPUs too."""

import os
from contextlib import nullcontext

import pytest
import ranks
import torch
import torch.distributed as dist
from sharded import whole
from table import assert_identical
from tiny import tiny_trainer

import lowbit
from lowbit.integrations.transformers import attach
from lowbit.sharding.dtensors import is_dtensor
from lowbit.state.int8.tensor import is_int8

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.slow,
    ranks.on_the_cpu,
    pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions are refused"),
]


def _allow_fsdp_on_cpus():
    """Accelerate takes its FSDP plugin only on GPUs."""
    init = accelerate.state.AcceleratorState.__init__

    def with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        init(state, *args, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type

    accelerate.state.AcceleratorState.__init__ = with_plugin
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")


def _trained(folder, is_patched, resume=None, **config):
    options = {"quantize_weights": True, "gradients": "quantized"}
    with lowbit.patch(**options) if is_patched else nullcontext():
        trainer = tiny_trainer(folder, fsdp=True, fsdp_config=config, optim="adamw_torch")
        if not is_patched:
            attach(trainer, **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(folder / "final")
    dist.barrier()
    weight = trainer.model.lm_head.weight
    assert (is_dtensor(weight), is_int8(weight)) == (True, True)
    return dict(whole(trainer.model.state_dict()))


def _both_routes(folder):
    _allow_fsdp_on_cpus()
    weights = _trained(first := folder / "attached", False, cpu_ram_efficient_loading=True)
    opened = transformers.AutoModelForCausalLM.from_pretrained
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")
        assert_identical(dict(opened(first / "final").state_dict()), weights)
        start = tiny_trainer(folder).model.lm_head.weight
    assert 1e-3 < (weights["lm_head.weight"] - start).abs().max() < 1e-2
    assert_identical(_trained(folder / "patched", True, str(first / "checkpoint-2")), weights)
    trainer = tiny_trainer(folder, fsdp=True)
    trainer.accelerator.state.fsdp_plugin.fsdp_version = 1  # which cannot be built on a CPU
    with pytest.raises(ValueError, match="FSDP1 cannot shard 8-bit weights"):
        attach(trainer, quantize_weights=True)


def test_attach_trains_and_saves_a_plain_model_and_the_patch_resumes_it_exactly(tmp_path):
    ranks.run(2, _both_routes, tmp_path)

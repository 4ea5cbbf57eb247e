"""8-bit weights in transformers' models, and under its Trainer."""

import pytest
import torch
from int8 import plain_copy, quantized
from table import assert_identical, needs_llvm
from tiny import tiny_trainer

import lowbit
from lowbit.integrations.transformers import attach

transformers = pytest.importorskip("transformers")
pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:torch")]


def gpt2():
    """It has Conv1D layers and a tied output layer."""
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 64, "n_head": 2, "n_positions": 16, "vocab_size": 64}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "bf16": True}),
        ({"factored": True, "gradients": "backward"}, {"max_grad_norm": 0}),
    ],
    ids=["ordinary", "in backward"],
)
def test_trainer_saves_floats_and_resumes_exactly(options, arguments, tmp_path):
    whole, resumed = (tiny_trainer(tmp_path / x, model=gpt2(), **arguments) for x in "ab")
    for trainer, start in ((whole, None), (resumed, tmp_path / "a" / "checkpoint-2")):
        attach(trainer, quantize_weights=True, **options)
        trainer.train(resume_from_checkpoint=start and str(start))
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    before = quantized(gpt2()).state_dict()
    assert not torch.equal(whole.model.state_dict()["lm_head.weight"], before["lm_head.weight"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a" / "checkpoint-4")
    assert_identical(loaded.state_dict(), plain_copy(whole.model).state_dict())


def test_a_dequantized_model_loads_in_plain_transformers(tmp_path):
    model, prompt = gpt2().eval(), torch.tensor([[1, 2, 3]])
    assert len(lowbit.quantize_weights(model).quantized) == 5
    expected = model(prompt).logits.detach()
    generate = {"max_new_tokens": 4, "pad_token_id": 0}
    assert_identical(*(x.generate(prompt, **generate) for x in (model, plain_copy(model))))
    lowbit.dequantize_weights(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded(prompt).logits, expected)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [("AdamWScheduleFree", {}, "cannot train 8-bit"), (None, {"block_size": 64}, "block_size=128")],
)
def test_attach_refuses_before_it_converts(algorithm, options, message, tmp_path):
    trainer = tiny_trainer(tmp_path)
    with pytest.raises(ValueError, match=message):
        attach(trainer, algorithm, quantize_weights=True, **options)
    assert {type(x) for x in trainer.model.parameters()} == {torch.nn.Parameter}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:an 8-bit weight is being changed")
def test_lora_stays_in_floats_loads_on_a_plain_model_and_merges(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=64, target_modules=["c_attn"], init_lora_weights=False)
    model, prompt = peft.get_peft_model(gpt2(), config).eval(), torch.tensor([[1, 2, 3]])
    assert not [name for name in lowbit.quantize_weights(model).quantized if "lora" in name]
    expected = model(prompt).logits.detach()
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(plain_copy(quantized(gpt2())), tmp_path).eval()
    torch.testing.assert_close(loaded(prompt).logits, expected)
    torch.testing.assert_close(model.merge_and_unload()(prompt).logits, expected, atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore:an 8-bit weight is being changed")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_merging_and_unmerging_a_changing_adapter_leaves_the_base_in_place(dtype):
    peft = pytest.importorskip("peft")
    base = torch.nn.Sequential(torch.nn.Linear(256, 64, dtype=dtype))
    torch.nn.init.normal_(weight := base[0].weight, std=0.02)
    model = quantized(peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"])))
    start = weight.detach().float().clone()
    for _ in range(100):
        base[0].lora_B["default"].weight.data.add_(torch.randn(64, 8), alpha=2e-3)
        model.merge_adapter()
        merged = weight.float() - start
        model.unmerge_adapter()
    change = base[0].get_delta_weight("default")
    assert ((merged * change).sum() / change.square().sum()).item() == pytest.approx(1, abs=0.01)
    assert (weight.float() - start).norm() < 0.01 * start.norm()


def test_accelerates_offloading_is_refused_before_it_changes_anything(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantized(torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)))
    expected = model(inputs := torch.randn(2, 64))
    with pytest.raises(RuntimeError, match=r"cpu_offload cannot take .*dequantize_weights"):
        accelerate.cpu_offload(model)
    with pytest.raises(RuntimeError, match=r"disk_offload cannot take .*dequantize_weights"):
        accelerate.disk_offload(model, tmp_path)
    for device, value in (("meta", None), ("cpu", torch.ones(64, 64))):
        with pytest.raises(RuntimeError, match=r"set_module_tensor_to_device.*dequantize_weights"):
            accelerate.utils.set_module_tensor_to_device(model, "1.weight", device, value)
    assert not any(x.is_meta for x in model.parameters())
    assert not list(tmp_path.iterdir())
    assert_identical(model(inputs), expected)
    torch.testing.assert_close(accelerate.cpu_offload(plain_copy(model))(inputs), expected)

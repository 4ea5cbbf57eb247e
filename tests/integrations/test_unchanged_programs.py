"""The smallest recipes under `patch`, in programs that use Trainer, Accelerate or Lightning."""

import pytest
import torch
from table import assert_identical, needs_llvm
from tiny import tiny_model, tiny_trainer

import lowbit
from lowbit.integrations.transformers import attach
from lowbit.state.int8.tensor import Int8Weight

transformers = pytest.importorskip("transformers")
pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch|peft)")]

SUMS = {"quantize_weights": True, "factored": True, "gradients": "quantized"}
IN_BACKWARD = SUMS | {"gradients": "backward"}
ROWS = torch.randint(64, (8, 8), generator=torch.Generator().manual_seed(0))


def in_8_bits(model):
    return {name for name, x in model.named_parameters() if isinstance(x, Int8Weight)}


def assert_is_trained_and_plain(state_dict):
    assert {(type(x), x.dtype) for x in state_dict.values()} == {(torch.Tensor, torch.float32)}
    (model := tiny_model()).load_state_dict(state_dict)
    assert model(ROWS, labels=ROWS).loss < tiny_model()(ROWS, labels=ROWS).loss


@pytest.mark.parametrize(
    ("options", "arguments"),
    [(SUMS, {"gradient_accumulation_steps": 2}), (IN_BACKWARD, {"max_grad_norm": 0})],
    ids=["sums", "in backward"],
)
def test_trainer_trains_resumes_exactly_and_leaves_a_plain_folder(options, arguments, tmp_path):
    with lowbit.patch(**options):
        whole, resumed = (tiny_trainer(tmp_path / x, **arguments) for x in "ab")
        whole.train()
        resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-2"))
        resumed.save_model()
    assert len(in_8_bits(resumed.model)) == 9
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    assert_identical(dict(loaded.state_dict()), dict(whole.model.state_dict()))
    assert_is_trained_and_plain(loaded.state_dict())


def test_trainer_trains_8_bit_weights_with_an_optimizer_of_bitsandbytes(tmp_path):
    with lowbit.patch(**SUMS):
        (trainer := tiny_trainer(tmp_path, optim="adamw_8bit")).train()
        assert_is_trained_and_plain(trainer.model.state_dict())
        with pytest.raises(NotImplementedError, match="no floats"):
            trainer.model.lm_head.weight.data_ptr()
    assert len(in_8_bits(trainer.model)) == 9


def test_trainer_converts_a_resized_model_with_adapters_before_it_moves_it(tmp_path):
    peft, seen = pytest.importorskip("peft"), []

    class Watching(transformers.Trainer):
        def _move_model_to_device(self, model, device):
            seen.append(in_8_bits(model))

    with lowbit.patch(**SUMS):
        (model := tiny_model()).resize_token_embeddings(80, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj"]))
        tiny_trainer(tmp_path, Watching, model).train()
    assert seen == [in_8_bits(model)]
    assert len(seen[0]) == 9
    assert not any("lora" in name for name in seen[0])


def test_each_model_from_trainers_model_init_is_converted(tmp_path):
    with lowbit.patch(**SUMS):
        args = transformers.TrainingArguments(tmp_path)
        trainer = transformers.Trainer(model_init=lambda: tiny_model(), args=args)
        assert in_8_bits(trainer.model) == in_8_bits(trainer.call_model_init()) != set()


def test_an_optimizer_of_adapters_alone_finds_the_whole_model():
    peft = pytest.importorskip("peft")
    with lowbit.patch(**SUMS):
        model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]))
        torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
    assert len(in_8_bits(model)) == 9


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({}, "max_grad_norm=1"), ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "steps=2")],
)
def test_trainers_that_cannot_step_in_backward_are_refused_at_once(arguments, named, tmp_path):
    model, message = tiny_model(), f"{named}.*--gradients quantized"
    with lowbit.patch(**IN_BACKWARD), pytest.raises(RuntimeError, match=message):
        tiny_trainer(tmp_path, model=model, **arguments)
    trainer = tiny_trainer(tmp_path, model=model, **arguments)
    with pytest.raises(RuntimeError, match=message):
        attach(trainer, **IN_BACKWARD)
    assert not in_8_bits(model)


def tiny_mixture():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    # On a CPU, the default needs torch 2.11 for 8-bit experts.
    kernels = {"experts_implementation": "eager"} if torch.__version__ < "2.11" else {}
    config = transformers.MixtralConfig(**sizes, **heads, **kernels, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ({}, {"quantize_weights": True}, False),
        ({}, {"quantize_weights": True, "quantize_experts": True}, True),
        ({"optim_args": "quantize_weights=True, factored=True"}, {}, True),
    ],
)
def test_attach_converts_stacked_experts_if_asked(arguments, options, expected, tmp_path):
    trainer = tiny_trainer(tmp_path, model=tiny_mixture(), max_steps=2, **arguments)
    attach(trainer, **options)
    trainer.train()
    assert "lm_head.weight" in in_8_bits(trainer.model)
    assert any("experts" in name for name in in_8_bits(trainer.model)) == expected


def test_attach_refuses_experts_without_weights(tmp_path):
    with pytest.raises(ValueError, match="no effect without quantize_weights"):
        attach(tiny_trainer(tmp_path), quantize_experts=True)


def with_accelerate(folder, accumulation, resumes=False):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        gradient_accumulation_steps=accumulation
    )
    model = tiny_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if resumes:
        accelerator.load_state(folder)
    for i, rows in list(enumerate(ROWS.chunk(4)))[2 * resumes :]:
        with accelerator.accumulate(model):
            accelerator.backward(model(rows, labels=rows).loss)
            if accelerator.sync_gradients and accumulation > 1:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if i == 1:
            accelerator.save_state(folder)
    return model


def with_lightning(folder, accumulation, resumes=False):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, rows):
            return self.model(rows, labels=rows).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = tiny_model()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        logger=False,
        callbacks=[saving],
        accumulate_grad_batches=accumulation,
        gradient_clip_val=1.0 if accumulation > 1 else None,
    )
    start = folder / "epoch=0.ckpt" if resumes else None
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, 4), ckpt_path=start)
    return module.model


programs = pytest.mark.parametrize("program", [with_accelerate, with_lightning])


@programs
@pytest.mark.parametrize(("options", "count"), [(SUMS, 2), (IN_BACKWARD, 1)], ids=["sums", "none"])
def test_a_program_trains_and_resumes_exactly(program, options, count, tmp_path):
    with lowbit.patch(**options):
        whole, resumed = (program(tmp_path, count, resumes) for resumes in (False, True))
    assert len(in_8_bits(resumed)) == 9
    assert_identical(resumed.state_dict(), whole.state_dict())
    assert_is_trained_and_plain(resumed.state_dict())


@programs
def test_a_program_that_accumulates_is_refused_before_backward(program, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.autograd, "backward")
    with lowbit.patch(**IN_BACKWARD), pytest.raises(RuntimeError, match="--gradients quantized"):
        program(tmp_path, 2)


def test_accelerates_save_model_writes_floats_after_an_explicit_conversion(tmp_path):
    lowbit.quantize_weights(model := tiny_model())
    pytest.importorskip("accelerate").Accelerator().save_model(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.clone())


def test_convert_gives_stacked_experts_their_shape(command, tmp_path):
    lowbit.quantize_weights(model := tiny_mixture(), experts=True)
    torch.save(model.state_dict(), tmp_path / "packed.pt")
    assert command("convert", "packed.pt", "plain.pt")[0] in (0, None)
    (plain := tiny_mixture()).load_state_dict(torch.load(tmp_path / "plain.pt"))
    torch.testing.assert_close(plain(ROWS).logits, model(ROWS).logits)

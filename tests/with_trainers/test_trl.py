"""`attach` on TRL's trainers."""

import math

import datasets
import pytest
import transformers
import trl
from table import assert_identical, is_quantized, snapshot
from tiny import ARGUMENTS, tiny_model

import lowbit
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import attach
from lowbit.state.int8.tensor import Int8Weight

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPTS = [f"{i} + {i} =" for i in range(16)]
ANSWERS, WRONG = ([f" {factor * i}" for i in range(16)] for factor in (2, 3))
SAMPLED = {"num_generations": 2, "max_completion_length": 4}


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


#: Each one's data, further arguments of its config, and further arguments of its own.
TRAINERS = {
    "SFT": ({"prompt": PROMPTS, "completion": ANSWERS}, {}, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": ANSWERS, "rejected": WRONG}, {}, {}),
    "KTO": ({"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False] * 8}, {}, {}),
    "GRPO": ({"prompt": PROMPTS}, SAMPLED, {"reward_funcs": reward}),
    "RLOO": ({"prompt": PROMPTS}, SAMPLED, {"reward_funcs": reward}),
}


def saved_base(folder):
    for part in (tiny_model(vocabulary=384), transformers.ByT5Tokenizer()):
        part.save_pretrained(folder / "base")
    return str(folder / "base")


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("gradients", [None, "quantized"])
def test_a_trl_trainer_trains_saves_and_resumes(name, gradients, tmp_path):
    data, settings, more = TRAINERS[name]
    base = saved_base(tmp_path)

    def trained(**resuming):
        args = getattr(trl, f"{name}Config")(str(tmp_path), bf16=False, **ARGUMENTS, **settings)
        dataset = datasets.Dataset.from_dict(data)
        kind = getattr(trl, f"{name}Trainer")
        trainer = kind(base, args=args, train_dataset=dataset, **more)
        attach(trainer, gradients=gradients)
        trainer.train(**resuming)
        return trainer, unwrapped(trainer.optimizer)

    trainer, straight = trained()
    weight = trainer.model.lm_head.weight
    assert is_quantized(straight, weight)
    assert not weight.equal(tiny_model(vocabulary=384).lm_head.weight)
    assert max(entry["grad_norm"] for entry in trainer.state.log_history[:-1]) > 0
    _, resumed = trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_identical(snapshot(resumed), snapshot(straight))


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trl_trainer_gets_8_bit_weights_under_the_patch(name, tmp_path):
    data, settings, more = TRAINERS[name]
    base = saved_base(tmp_path)
    with lowbit.patch(quantize_weights=True, factored=True, gradients="quantized"):
        args = getattr(trl, f"{name}Config")(str(tmp_path), bf16=False, **ARGUMENTS, **settings)
        dataset = datasets.Dataset.from_dict(data)
        trainer = getattr(trl, f"{name}Trainer")(base, args=args, train_dataset=dataset, **more)
        trainer.train()
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        assert isinstance(model.lm_head.weight, Int8Weight)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert saved.lm_head.weight.equal(trainer.model.lm_head.weight.clone())
    if name == "DPO":
        assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_attach_converts_the_reference_so_that_dpo_starts_at_ln_2(tmp_path):
    args = trl.DPOConfig(str(tmp_path), bf16=False, **ARGUMENTS | {"max_steps": 1})
    dataset = datasets.Dataset.from_dict(TRAINERS["DPO"][0])
    trainer = trl.DPOTrainer(saved_base(tmp_path), args=args, train_dataset=dataset)
    attach(trainer, quantize_weights=True)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-6)

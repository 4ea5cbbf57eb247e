"""`attach` on TRL's trainers."""

import datasets
import pytest
import transformers
import trl
from table import assert_identical, is_quantized, snapshot
from tiny import ARGUMENTS, tiny_model

from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import attach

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


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("gradients", [None, "quantized"])
def test_a_trl_trainer_trains_saves_and_resumes(name, gradients, tmp_path):
    data, settings, more = TRAINERS[name]
    tiny_model(vocabulary=384).save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "base")

    def trained(**resuming):
        args = getattr(trl, f"{name}Config")(str(tmp_path), bf16=False, **ARGUMENTS, **settings)
        dataset = datasets.Dataset.from_dict(data)
        kind = getattr(trl, f"{name}Trainer")
        trainer = kind(str(tmp_path / "base"), args=args, train_dataset=dataset, **more)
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

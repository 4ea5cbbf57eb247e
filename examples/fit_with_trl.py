"""Fine-tune a language model on the lines of a text file with TRL. It never names the optimizer.

TRL's SFTTrainer uses checkpointing and a chunked loss by default.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("text", type=Path, help="in UTF-8")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=100)
given = parser.parse_args()

lines = [line for line in given.text.read_text("utf-8-sig").splitlines() if line.strip()]
args = SFTConfig(
    given.output,
    max_steps=given.steps,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    model_init_kwargs={"dtype": torch.bfloat16},
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = SFTTrainer(given.model, args, train_dataset=Dataset.from_dict({"text": lines}))
trainer.train()
trainer.save_model()

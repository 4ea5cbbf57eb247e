"""Fine-tune DistilGPT2 on a text file with Hugging Face's Trainer and 8-bit AdamW.

    python examples/finetune.py book.txt --steps 100

It needs transformers and accelerate. Stop it at any time: the same command goes on from the last
checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import lowbit
from lowbit.integrations.transformers import trainer_optimizer

WINDOW = 64  # tokens


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="checkpoints")
    given = parser.parse_args(arguments)
    try:
        text = given.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(given.model)(text, verbose=False).input_ids)
    if len(tokens) < WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, and needs at least {WINDOW}")

    args = TrainingArguments(
        given.output,
        max_steps=given.steps,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=4,
        logging_steps=10,
        save_steps=20,
        save_total_limit=2,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(given.model),
        args,
        train_dataset=[{"input_ids": x, "labels": x} for x in tokens.unfold(0, WINDOW, WINDOW)],
        optimizer_cls_and_kwargs=trainer_optimizer(args),  # the one new line
    )
    last = get_last_checkpoint(given.output) if Path(given.output).is_dir() else None
    if last:
        print(f"Resuming from {last}")
    trainer.train(resume_from_checkpoint=last)

    recipes = lowbit.memory_report(trainer.optimizer).recipes
    ours, full = (recipes[name].state / 1e6 for name in ("this optimizer", "fp32 state"))
    print(f"Optimizer state: {ours:.1f} MB in place of {full:.1f} MB, {full - ours:.1f} MB saved")
    return trainer


if __name__ == "__main__":
    main()

"""A program that knows nothing of its optimizer: load a folder, take two short steps, and save."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

source, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source)
rows = torch.randint(model.config.vocab_size, (2, 16), generator=torch.Generator().manual_seed(0))
args = TrainingArguments(
    output,
    max_steps=2,
    per_device_train_batch_size=1,
    max_grad_norm=0,
    save_strategy="no",
    logging_steps=1,
    use_cpu=True,
)
trainer = Trainer(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
trainer.train()
trainer.save_model()

"""Fine-tune a language model on a text file, with few activations. It never names the optimizer.

It uses checkpointing, and torch's chunked loss, which needs torch 2.13. The same command goes on
from the last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import linear_cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class ChunkedLossTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.model_accepts_loss_kwargs = False  # so Trainer averages over micro-batches
        outputs = model(inputs["input_ids"], logits_to_keep=1, output_hidden_states=True)
        hidden = outputs.hidden_states[-1][:, :-1].flatten(0, 1)
        head = self.model.get_output_embeddings().weight
        targets = inputs["labels"][:, 1:].flatten()
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=64, acc_policy="compact")
        return linear_cross_entropy(hidden, head, targets, options=options).float()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("text", type=Path, help="in UTF-8")
parser.add_argument("output", type=Path)
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--steps", type=int, default=100)
given = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(given.model)
tokens = torch.tensor(tokenizer(given.text.read_text("utf-8-sig"), verbose=False).input_ids)
if len(tokens) < given.tokens:
    parser.error(f"the text has {len(tokens)} tokens, and needs at least {given.tokens}")
rows = tokens.unfold(0, given.tokens, given.tokens)
args = TrainingArguments(
    given.output,
    max_steps=given.steps,
    lr_scheduler_type="constant",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    logging_steps=1,
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = ChunkedLossTrainer(
    AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16),
    args,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(given.output))
trainer.save_model()
tokenizer.save_pretrained(given.output)

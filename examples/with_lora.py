"""PEFT's LoRA under Trainer, with mixed precision and clipping. It needs the package peft."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from lowbit.integrations.transformers import trainer_optimizer


def train(folder, choose_optimizer=trainer_optimizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    model = get_peft_model(base, LoraConfig(r=32, target_modules="all-linear"))
    args = TrainingArguments(
        folder,
        max_steps=20,
        learning_rate=1e-2,
        bf16=True,
        max_grad_norm=0.1,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
    )
    counting = [{"input_ids": x, "labels": x} for x in torch.arange(50).unfold(0, 16, 1)]
    trainer = Trainer(
        model, args, train_dataset=counting, optimizer_cls_and_kwargs=choose_optimizer(args)
    )
    trainer.train()
    return trainer.state.log_history[-2]["loss"], trainer.optimizer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"loss {train(folder)[0]:.3f}")

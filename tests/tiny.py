"""A tiny language model under Trainer. Programs that run in other processes import this too."""

import torch


def tiny_model(vocabulary=64):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=vocabulary)
    return transformers.LlamaForCausalLM(config)


#: Four steps, with a checkpoint after the second.
ARGUMENTS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3}
ARGUMENTS |= {"per_device_train_batch_size": 4, "disable_tqdm": True, "use_cpu": True}


def tiny_trainer(folder, kind=None, model=None, **arguments):
    import transformers

    rows = torch.randint(64, (32, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    args = transformers.TrainingArguments(folder, **ARGUMENTS | arguments)
    return (kind or transformers.Trainer)(model or tiny_model(), args, train_dataset=data)

"""Pretrained models with tied embeddings, fine-tuned on the language task's text."""

from functools import cached_property

import torch

from tasks.language import Language


class Finetuning(Language):
    """DistilGPT2, with 82M parameters."""

    pretrained = "distilbert/distilgpt2"
    batch_size, lr = 2, 5e-5
    held_out_tokens = 8192  # all of them would take longer than a short run

    def __init__(self, folder, steps=200):
        super().__init__(folder, steps=steps)

    @cached_property
    def splits(self):
        import transformers

        transformers.logging.set_verbosity_error()  # the text is longer than the context, of course
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.pretrained)
        ids = torch.tensor(tokenizer(self.text.decode())["input_ids"])
        training, held_out = ids.tensor_split([len(ids) * 9 // 10])
        return training, held_out[: self.held_out_tokens + 1]

    def model(self):
        import transformers

        transformers.logging.disable_progress_bar()
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self.pretrained, dtype=torch.float32)

    def loss(self, model, batch):
        return model(batch, labels=batch).loss


class SmolLM2(Finetuning):
    pretrained = "HuggingFaceTB/SmolLM2-135M"
    window, held_out_tokens = 128, 16_384

"""DistilGPT2, 82M parameters with a tied embedding, fine-tuned on the language task's text."""

from functools import cached_property

import torch

from tasks.language import Language

MODEL = "distilbert/distilgpt2"


class Finetuning(Language):
    batch_size, lr = 2, 5e-5

    def __init__(self, folder):
        super().__init__(folder, steps=200)

    @cached_property
    def splits(self):
        import transformers

        transformers.logging.set_verbosity_error()  # the text is longer than the context, of course
        ids = transformers.AutoTokenizer.from_pretrained(MODEL)(self.text.decode())["input_ids"]
        return torch.tensor(ids).tensor_split([len(ids) * 9 // 10])

    def model(self):
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def loss(self, model, batch):
        return model(batch, labels=batch).loss

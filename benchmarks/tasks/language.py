"""A word-level GPT of 0.7M parameters, from scratch on WikiText-2."""

import re
from functools import cached_property

import torch

from lowbit.cli.text import built_in_text, read_text
from lowbit.cli.transformer import CONTEXT, Transformer
from tasks.base import Task, number_words


class Language(Task):
    """The validation and test splits are joined, and their last tenth is held out."""

    batch_size = 8
    window = CONTEXT + 1  # tokens
    vocabulary = 2048
    lr = 2e-3

    def __init__(self, folder, beta2=0.999, steps=1500):
        super().__init__(folder)
        self.steps = steps
        self.hyperparameters = {"betas": (0.9, beta2), "eps": 1e-8, "weight_decay": 0.1}

    @cached_property
    def text(self):
        """Python's manual stands in where there is no data folder."""
        if self.folder is None:
            return built_in_text()
        return b"".join(
            read_text(self.folder / "wikitext-2" / f"{s}.txt") for s in ("valid", "test")
        )

    @cached_property
    def splits(self):
        words = re.findall(rb"<unk>|\w+|\S", self.text)
        cut = len(words) * 9 // 10
        numbers = number_words(words[:cut], self.vocabulary)
        return torch.tensor([numbers.get(word, 0) for word in words]).tensor_split([cut])

    def model(self):
        return Transformer(self.vocabulary, width=128, layers=2)

    def batches(self, generator):
        windows = self.splits[0].unfold(0, self.window, 1)
        while True:
            yield windows[torch.randint(len(windows), (self.batch_size,), generator=generator)]

    def loss(self, model, batch):
        return model(batch)

    def evaluate(self, model):
        windows = self.splits[1].unfold(0, self.window, self.window - 1)
        return {
            "loss": sum(self.loss(model, w).item() * len(w) for w in windows.split(16))
            / len(windows)
        }


class Pretraining(Language):
    """The same GPT, set up so that momentum helps and that runs with one seed stay together."""

    batch_size, lr = 32, 8e-3

    def __init__(self, folder):
        super().__init__(folder, beta2=0.99, steps=400)

    def model(self):
        return Transformer(self.vocabulary, width=128, layers=2, text=self.splits[0])

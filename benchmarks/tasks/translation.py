"""An encoder-decoder transformer of 1.5M parameters, German to English on Multi30k."""

import gzip
import re
from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import nn

from tasks.base import Task, like_lengths, number_words

_VOCABULARY, _WIDTH, _LONGEST = 3000, 128, 48
_SPECIAL = _PAD, _UNKNOWN, _START, _END = range(4)


class _Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = (nn.Embedding(_VOCABULARY, _WIDTH) for _ in range(2))
        self.positions = nn.Embedding(_LONGEST, _WIDTH)
        for embedding in (self.source, self.target, self.positions):
            nn.init.normal_(embedding.weight, std=_WIDTH**-0.5)
        self.core = nn.Transformer(_WIDTH, 4, 2, 2, 2 * _WIDTH, dropout=0.0, batch_first=True)
        self.core.encoder.use_nested_tensor = False

    def _embed(self, embedding, words):
        return (embedding(words) + self.positions.weight[: words.shape[1]]) * _WIDTH**0.5

    def encode(self, source):
        padding = source == _PAD
        return self.core.encoder(self._embed(self.source, source), None, padding), padding

    def decode(self, prefix, memory, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(prefix.shape[1])
        x = self._embed(self.target, prefix)
        return self.core.decoder(x, memory, mask, memory_key_padding_mask=padding)

    def logits(self, x):
        return F.linear(x, self.target.weight)


def _padded(sentences):
    return nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=_PAD)


class Translation(Task):
    """BLEU is of greedy, lower-case translations of the 2016 test set."""

    algorithm = "Adam"
    metric = "BLEU"
    steps = 500
    lr = 2e-3

    def __init__(self, folder):
        super().__init__(folder)
        self.hyperparameters = {"betas": (0.9, 0.98), "eps": 1e-8}

    def _lines(self, split, language):
        data = gzip.decompress((self.folder / "multi30k" / f"{split}.{language}.gz").read_bytes())
        return data.decode().lower().strip().split("\n")

    def _words(self, split, language):
        return [re.findall(r"\w+(?:['-]\w+)*|\S", line) for line in self._lines(split, language)]

    @cached_property
    def numbers(self):
        words = {key: (w for s in self._words("train", key) for w in s) for key in ("de", "en")}
        return {key: number_words(w, _VOCABULARY, len(_SPECIAL)) for key, w in words.items()}

    def _sentences(self, split, language):
        numbers = self.numbers[language]
        return [
            torch.tensor([_START, *(numbers.get(w, _UNKNOWN) for w in words[: _LONGEST - 2]), _END])
            for words in self._words(split, language)
        ]

    def check(self):
        import sacrebleu  # noqa: F401

        for split, language in product(("train", "val", "test_2016_flickr"), ("de", "en")):
            self._lines(split, language)

    def model(self):
        return _Translator()

    def batches(self, generator):
        source, target = (self._sentences("train", language) for language in ("de", "en"))
        for batch in like_lengths([len(s) for s in source], 32, generator):
            yield _padded([source[i] for i in batch]), _padded([target[i] for i in batch])

    def loss(self, model, batch):
        source, target = batch
        real = target[:, 1:] != _PAD
        x = model.decode(target[:, :-1], *model.encode(source))
        return F.cross_entropy(model.logits(x[real]), target[:, 1:][real])

    def evaluate(self, model):
        import sacrebleu

        held_out = [_padded(self._sentences("val", language)) for language in ("de", "en")]
        source = self._sentences("test_2016_flickr", "de")
        pairs = zip(source, self._lines("test_2016_flickr", "en"), strict=True)
        source, references = zip(*sorted(pairs, key=lambda pair: len(pair[0])), strict=True)
        found = []
        for start in range(0, len(source), 50):
            found += self._translate(model, _padded(source[start : start + 50]))
        bleu = sacrebleu.corpus_bleu(found, [references], force=True).score
        return {"loss": self.loss(model, held_out).item(), "BLEU": bleu}

    def _translate(self, model, source):
        encoded, output = model.encode(source), source[:, :1]
        for _ in range(min(source.shape[1] + 6, _LONGEST)):
            best = model.logits(model.decode(output, *encoded)[:, -1]).argmax(1, keepdim=True)
            output = torch.cat([output, best], 1)
            if (output == _END).any(1).all():
                break
        words = {number: word for word, number in self.numbers["en"].items()}
        rows = ([*row, _END] for row in output[:, 1:].tolist())
        return [" ".join(words.get(n, "unk") for n in row[: row.index(_END)]) for row in rows]

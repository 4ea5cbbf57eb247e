"""DistilBERT, 67M parameters, fine-tuned on SST-2."""

from functools import cached_property

import torch

from tasks.base import Task, like_lengths

MODEL = "distilbert/distilbert-base-uncased"


class Sentiment(Task):
    metric = "accuracy"
    steps = 64
    lr = 5e-5

    def __init__(self, folder):
        super().__init__(folder)
        self.hyperparameters = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

    @cached_property
    def tokenizer(self):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(MODEL)

    def _examples(self, split):
        lines = (self.folder / "sst-2" / f"{split}.tsv").read_text(encoding="utf-8").splitlines()
        pairs = (line.rsplit("\t", 1) for line in lines if line.strip())
        return [(self.tokenizer(text)["input_ids"], int(label)) for text, label in pairs]

    def _collate(self, examples):
        ids, labels = zip(*examples, strict=True)
        padded = self.tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt")
        return {**padded, "labels": torch.tensor(labels)}

    def check(self):
        super().check()
        self._examples("dev")

    def model(self):
        import transformers

        transformers.logging.set_verbosity_error()  # the new classifier is no news
        transformers.logging.disable_progress_bar()
        return transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    def batches(self, generator):
        examples = self._examples("train")
        for batch in like_lengths([len(ids) for ids, _ in examples], 8, generator):
            yield self._collate([examples[i] for i in batch])

    def loss(self, model, batch):
        return model(**batch).loss

    def evaluate(self, model):
        examples = sorted(self._examples("dev"), key=lambda example: len(example[0]))
        loss = correct = 0
        for start in range(0, len(examples), 32):
            batch = self._collate(examples[start : start + 32])
            output = model(**batch)
            loss += output.loss.item() * len(batch["labels"])
            correct += (output.logits.argmax(1) == batch["labels"]).sum().item()
        return {"loss": loss / len(examples), "accuracy": 100 * correct / len(examples)}

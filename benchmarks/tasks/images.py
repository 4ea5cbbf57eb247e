"""A residual network of 0.2M parameters on Fashion-MNIST."""

import gzip
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tasks.base import Task

_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def _convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class Images(Task):
    algorithm = "SGD"
    metric = "accuracy"
    clip = None
    steps = 500
    seeds = 4
    lr = 0.025

    def __init__(self, folder):
        super().__init__(folder)
        self.hyperparameters = {"momentum": 0.9, "weight_decay": 5e-4}

    @cached_property
    def splits(self):
        own = self.folder / "fashion-mnist"
        folder = _DEBIAN if _DEBIAN.is_dir() and not own.is_dir() else own

        def read(name, header):
            data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        return [
            (
                read(f"{split}-images-idx3", 16).view(-1, 1, 28, 28) / 255,
                read(f"{split}-labels-idx1", 8).long(),
            )
            for split in ("train", "t10k")
        ]

    def model(self):
        stem = (_convolution(1, 24, 3, stride=2), nn.ReLU())
        body = (_Residual(24, 24, 1), _Residual(24, 48, 2), _Residual(48, 96, 2))
        return nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))

    def batches(self, generator):
        images, labels = self.splits[0]
        while True:
            for batch in torch.randperm(len(images), generator=generator).split(50):
                yield images[batch], labels[batch]

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model):
        images, labels = self.splits[1]
        logits = torch.cat([model(part) for part in images.split(100)])
        accuracy = 100 * (logits.argmax(1) == labels).float().mean().item()
        return {"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy}

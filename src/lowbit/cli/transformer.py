"""A small GPT and its batches, for `lowbit compare` and the benchmarks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT = 64
_HEAD_WIDTH = 32


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return out


class Transformer(nn.Module):
    """A pre-norm decoder whose output layer is its embedding, as in GPT-2.

    Given the `text` that it will train on, it starts from the tokens' frequencies there. Learning
    those would otherwise take up the whole model for a while. When a run leaves that plateau is a
    matter of chance, which hides any real difference between two optimizers.
    """

    def __init__(
        self, vocabulary: int, width: int, layers: int, text: Tensor | None = None
    ) -> None:
        super().__init__()
        # This is no buffer, so that it stays in fp32 when the model is cast.
        self.prior = None if text is None else torch.bincount(text, minlength=vocabulary).log1p()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.Sequential(*(_Layer(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for param in self.parameters():
            if param.dim() == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each token of each window from those before."""
        x = self.layers(
            self.tokens(windows[:, :-1]) + self.positions.weight[: windows.shape[1] - 1]
        )
        logits = F.linear(self.norm(x), self.tokens.weight).float()
        if self.prior is not None:
            logits = logits + self.prior
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def sample_windows(tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(tokens) - CONTEXT, (count,), generator=generator, device="cpu")
    return tokens.unfold(0, CONTEXT + 1, 1)[starts].long()


def lr_factor(step: int, steps: int) -> float:
    """Warm up over the first tenth of the steps, then follow a cosine down to zero."""
    warm_up = min(1.0, (step + 1) / (0.1 * steps))
    return warm_up * 0.5 * (1 + math.cos(math.pi * step / steps))

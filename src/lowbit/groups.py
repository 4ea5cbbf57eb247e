"""Parameter groups for a model."""

from typing import Any

from torch import nn

from lowbit.nn import StableEmbedding
from lowbit.options import DEFAULTS, check

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def param_groups(
    model: nn.Module, weight_decay: float | None = None, *, embedding_bits: int | None = None
) -> list[dict[str, Any]]:
    """Split a model's trainable parameters into groups, for any lowbit optimizer.

    Biases, norms and other parameters of under two dimensions get no weight decay. A
    `StableEmbedding` gets a group with `bits=32`, which holds even if a wrapper replaces its
    weight later. A tied weight appears once, as an embedding if it is one. Each group has a
    "name", and empty ones are left out.

    Args:
        model: the module to take the parameters from.
        weight_decay: for the parameters that decay. None leaves it to the optimizer.
        embedding_bits: `bits` for ordinary embedding tables. None leaves it to the optimizer.

    >>> model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8))
    >>> for group in param_groups(model, weight_decay=0.1, embedding_bits=32):
    ...     print([tuple(param.shape) for param in group.pop("params")], group)
    [(8, 8)] {'name': 'decay', 'weight_decay': 0.1}
    [(8,)] {'name': 'no_decay', 'weight_decay': 0.0}
    [(100, 8)] {'name': 'embedding', 'weight_decay': 0.1, 'bits': 32}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, not a {type(model).__name__}")
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    bits = {} if embedding_bits is None else {"bits": embedding_bits}
    check({**DEFAULTS, **bits})
    settings: dict[str, dict[str, Any]] = {
        "decay": decay,
        "no_decay": {"weight_decay": 0.0},
        "embedding": {**decay, **bits},
        "stable_embedding": {**decay, "bits": 32},
    }
    tables = {m.weight for m in model.modules() if isinstance(m, _EMBEDDINGS)}
    stable = {m.weight for m in model.modules() if isinstance(m, StableEmbedding)}
    members: dict[str, list[nn.Parameter]] = {kind: [] for kind in settings}
    for param in model.parameters():
        if not param.requires_grad:
            continue
        if param in stable:
            kind = "stable_embedding"
        elif param in tables:
            kind = "embedding"
        else:
            kind = "decay" if param.dim() >= 2 else "no_decay"
        members[kind].append(param)
    return [
        {"params": params, "name": kind, **settings[kind]}
        for kind, params in members.items()
        if params
    ]

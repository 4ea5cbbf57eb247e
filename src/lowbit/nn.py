"""Layers that make low-bit training more stable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.state.options import pin

__all__ = ["StableEmbedding"]


class PinnedEmbedding(nn.Embedding):
    """Xavier-uniform weights, for which every lowbit optimizer keeps 32-bit state."""

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()

    # The pin is an attribute of the weight. These are the ways in which torch replaces a
    # weight or its attributes: assignment, conversion, loading, and copying.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)  # FSDP2 goes around it unless it is overridden

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._pin_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PinnedEmbedding":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._pin_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._pin_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pin_weight()

    def _pin_weight(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            pin(weight)


class StableEmbedding(PinnedEmbedding):
    """The embedding of Dettmers et al.: Xavier-uniform weights, then a LayerNorm.

    Every lowbit optimizer keeps 32-bit state for its weight, with no further set-up. Add
    position embeddings to its output. It takes the arguments of `torch.nn.Embedding`, and
    loads the state dict of bitsandbytes' layer of the same name.

    Examples:
        >>> StableEmbedding(1000, 64)(torch.tensor([3, 7])).shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        lookup = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, *lookup, _weight, _freeze, device, dtype)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device, dtype=self.weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        # The norm may be kept in higher precision than the table, as bitsandbytes keeps it.
        lookup = (self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
        rows = nn.functional.embedding(input, self.weight, *lookup, self.sparse)
        normed: Tensor = self.norm(rows.to(self.norm.weight.dtype))
        return normed.to(rows.dtype)

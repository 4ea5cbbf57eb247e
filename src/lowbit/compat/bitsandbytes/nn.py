"""bitsandbytes' embeddings, whose weights keep 32-bit state."""

from lowbit.nn import PinnedEmbedding, StableEmbedding

__all__ = ["Embedding", "StableEmbedding"]


class Embedding(PinnedEmbedding):
    """`torch.nn.Embedding` with Xavier-uniform weights, and 32-bit optimizer state."""

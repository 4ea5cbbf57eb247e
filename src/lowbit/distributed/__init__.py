"""For DistributedDataParallel. FSDP2, tensor parallelism and ZeRO need nothing from here."""

from lowbit.distributed.compression import compress_gradients

__all__ = ["compress_gradients"]

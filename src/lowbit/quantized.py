"""Block-wise quantization of any tensor, with the optimizers' own formats and kernels."""

from dataclasses import dataclass, replace

import torch

from lowbit.backends.tensors import is_plain
from lowbit.formats import SCHEMES, register
from lowbit.formats.base import Slot
from lowbit.formats.codebook import Codebook
from lowbit.formats.floats import LARGEST
from lowbit.ir.layout import real_view
from lowbit.sharding.shard import Shard
from lowbit.state.options import Precision, choice
from lowbit.state.recode import recode
from lowbit.state.storage import Storage


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """The result of `quantize`."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    _storage: Storage
    _tensors: dict[str, torch.Tensor]
    _codebook: Codebook | None  # for a process that gets this as a pickle

    @property
    def nbytes(self) -> int:
        """The bytes of codes and scales together."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def dequantize(self) -> torch.Tensor:
        """A new tensor with the shape, dtype and device of the original."""
        if self._codebook:
            register(self._codebook)
        dense = replace(self._storage, encoding=None)
        [values] = recode(
            self._tensors, self._storage, dense, Shard(self.shape), self.device
        ).values()
        if self.dtype.itemsize < 4:  # a scale that was rounded up may lie beyond the dtype
            values.clamp_(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        return values.to(self.dtype)

    def __repr__(self) -> str:
        return f"Quantized(shape={tuple(self.shape)}, dtype={self.dtype}, nbytes={self.nbytes})"


def quantize(
    t: torch.Tensor,
    bits: int = 8,
    scheme: str | Codebook = "dynamic",
    block_size: int | str | None = None,
    rounding: str = "nearest",
) -> Quantized:
    """Quantize a tensor in blocks, which run along its rows. The options are the optimizers'.

    With "dynamic" and "linear", a tensor that has no negative value gets unsigned codes, which
    are twice as fine. Stochastic rounding draws one number from torch's generator, like dropout.

    Raises:
        ValueError: for a bad option, or a tensor with infinite or NaN values.

    Examples:
        >>> packed = quantize(torch.tensor([0.0, 0.5, 2.0]))
        >>> packed.nbytes, packed.dequantize()
        (7, tensor([0.0000, 0.5023, 2.0000]))
    """
    chosen = {"bits": bits, "scheme": scheme, "block_size": block_size, "rounding": rounding}
    choice(chosen, "bits", (4, 8, 16, 32))
    precision = Precision.of({**chosen, "min_size": 0, "master_bits": None})
    values = finite_values(t, "quantize")
    slot = Slot("values", signed=bool(t.numel() and real_view(values).min() < 0))
    source = Storage((slot,), None, values.dtype)
    target = replace(source, encoding=precision.encoding)
    key = None if precision.rounding == "nearest" else int(torch.randint(2**32, (), device="cpu"))
    tensors = recode({slot.name: values}, source, target, Shard(t.shape), t.device, noise_key=key)
    codebook = SCHEMES[target.encoding.scheme].codebook if target.encoding else None
    return Quantized(t.shape, t.dtype, t.device, target, tensors, codebook)


def finite_values(t: torch.Tensor, caller: str) -> torch.Tensor:
    """The tensor's values, dense and in single precision. Raises unless formats can hold them."""
    if not isinstance(t, torch.Tensor) or not is_plain(t):
        raise TypeError(f"{caller} takes a plain tensor, not a {type(t).__name__}")
    if not (t.is_floating_point() or t.is_complex()):
        raise TypeError(f"{caller} takes floating-point values, not {t.dtype}")
    single = torch.complex64 if t.is_complex() else torch.float32
    values = t.detach().to_dense().resolve_conj().to(single)
    if t.numel() and not bool((torch.stack(real_view(values).aminmax()).abs() < LARGEST).all()):
        raise ValueError(
            f"{caller} takes finite values under {LARGEST:.1e}, and no NaN; replace the others "
            "with torch.nan_to_num"
        )
    return values

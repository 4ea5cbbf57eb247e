"""DistributedDataParallel's communication hook for one-byte gradients, with error feedback."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lowbit.checkpoint import VERSION, VERSION_KEY
from lowbit.distributed.exchange import BLOCK, average
from lowbit.ir.layout import ceil_div, real_view


def compress_gradients(ddp_model: DistributedDataParallel) -> "Compression":
    """Make DDP exchange gradients in 8-bit blocks, about a quarter of the bytes of fp32.

    What rounding loses is added to the next step's gradient. That residual takes two bytes per
    parameter; the result of this call saves and loads it. Infinity and NaN arrive as NaN on
    every rank. Call it once, before the first backward. It works with any optimizer.

    Raises:
        ValueError: if the model was wrapped under `optimize_ddp = "python_reducer"`.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        found = type(ddp_model).__name__
        raise TypeError(
            f"compress_gradients takes a DistributedDataParallel, not a {found}; wrap the model "
            "first"
        )
    if getattr(ddp_model, "_use_python_reducer", False):
        raise ValueError(
            "compress_gradients needs DDP's buckets, and there are none with "
            'torch._dynamo.config.optimize_ddp = "python_reducer"; leave that setting at its '
            "default when you build the DistributedDataParallel, or do not compress"
        )
    compression = Compression(ddp_model)
    ddp_model.register_comm_hook(compression, _hook)
    return compression


def _hook(compression: "Compression", bucket) -> Future[Tensor]:  # type: ignore[no-untyped-def]
    """DDP refuses any annotation of the bucket but a class that some builds of torch lack."""
    return compression._reduce(bucket)


class _Held(NamedTuple):
    name: str
    first_block: int  # among those of all parameters
    residual: Tensor  # flat, in the order in which the bucket holds the gradient


class Compression:
    """The state of `compress_gradients`. Each rank has its own."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._group: dist.ProcessGroup = model.process_group
        self._held: dict[Tensor, _Held] = {}
        self._places: dict[int, tuple[list[str], Tensor, int]] = {}  # by bucket
        blocks = 0
        for name, param in model.module.named_parameters():
            if param.requires_grad and name not in model.parameters_to_ignore:
                size = real_view(param).numel()
                residual = torch.zeros(size, dtype=torch.bfloat16, device=param.device)
                self._held[param] = _Held(name, blocks, residual)
                blocks += ceil_div(size, BLOCK)
        #: By bucket, in the last backward.
        self._overflowed = torch.zeros(len(self._held), dtype=torch.bool, device=model.device)

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals, under a key of its own, so that no saver merges the ranks'."""
        self._forget_an_overflow()
        residuals = {held.name: held.residual for held in self._held.values()}
        return {VERSION_KEY: VERSION, "world_size": self._group.size(), self._key: residuals}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raises ValueError, with nothing changed, unless this rank of a like run saved it."""
        live = self.state_dict()
        if not isinstance(state_dict, Mapping) or state_dict.get(VERSION_KEY) not in range(
            1, VERSION + 1
        ):
            raise ValueError(
                "this is no state of compress_gradients, or is from a newer lowbit; resume "
                "without it, or upgrade lowbit"
            )
        if state_dict.get("world_size") != live["world_size"]:
            raise ValueError(
                f"these residuals are of {state_dict.get('world_size')} ranks, and this run has "
                f"{live['world_size']}; resume without them, which loses one step's rounding error"
            )
        saved = state_dict.get(self._key)
        if not isinstance(saved, Mapping):
            raise ValueError(f"there is no {self._key!r}: every rank must save its own residuals")
        if strays := saved.keys() ^ live[self._key].keys():
            raise ValueError(
                f"only one of the model and the checkpoint has {strays.pop()!r}; resume without "
                "the residuals"
            )
        for name, residual in live[self._key].items():
            found = saved[name]
            if (
                not isinstance(found, Tensor)
                or (found.shape, found.dtype) != (residual.shape, residual.dtype)
                or not found.isfinite().all()
            ):
                raise ValueError(
                    f"the residual of {name!r} is not {len(residual)} finite bf16 values; resume "
                    "without the residuals"
                )
        for name, residual in live[self._key].items():
            residual.copy_(saved[name])

    @property
    def _key(self) -> str:
        return f"rank{dist.get_rank()}"

    @torch.no_grad()
    def _reduce(self, bucket: Any) -> Future[Tensor]:
        buffer: Tensor = bucket.buffer()
        if bucket.index() == 0:
            self._forget_an_overflow()
        if buffer.is_sparse or not buffer.numel():
            work = dist.all_reduce(
                buffer.div_(self._group.size()), group=self._group, async_op=True
            )
            plain: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
            return plain
        held = [self._held[param] for param in bucket.parameters()]
        grads = real_view(buffer).view(-1).split([len(x.residual) for x in held])
        places, rows = self._places_for(bucket.index(), held)
        blocks = torch.zeros(len(places), BLOCK, dtype=torch.float32, device=buffer.device)
        for values, grad, x in zip(_unpadded(blocks, held), grads, held, strict=True):
            values.copy_(grad).add_(x.residual)
        by_owner = blocks.new_zeros(rows, BLOCK).index_copy_(0, places, blocks)
        lost, mean = average(by_owner, self._group)
        for values, x in zip(_unpadded(lost[places], held), held, strict=True):
            x.residual.copy_(values)
        overflowed = self._overflowed[bucket.index()]

        def finish(done: Future[Tensor]) -> Tensor:
            for values, grad in zip(_unpadded(done.wait()[places], held), grads, strict=True):
                grad.copy_(values)
            overflowed.copy_(~buffer.isfinite().all())
            return buffer

        return mean.then(finish)

    def _forget_an_overflow(self) -> None:
        """Such a step is skipped, so its rounding errors must go, in its finite buckets too."""
        overflowed = self._overflowed.any()
        for held in self._held.values():
            held.residual.masked_fill_(overflowed.to(held.residual.device), 0)
        self._overflowed.zero_()

    def _places_for(self, index: int, held: Sequence[_Held]) -> tuple[Tensor, int]:
        """The row of each of a bucket's blocks when they are sorted by owner, and the rows in all.

        DDP deals parameters into new buckets after its first step. Neither a block's values nor
        its owner depend on the bucket, so a resumed run is the same to the bit.
        """
        names, ranks = [x.name for x in held], self._group.size()
        if index not in self._places or self._places[index][0] != names:
            counts = [ceil_div(len(x.residual), BLOCK) for x in held]
            numbers = [
                torch.arange(n, device="cpu") + x.first_block
                for n, x in zip(counts, held, strict=True)
            ]
            owners, order = (torch.cat(numbers) % ranks).sort(stable=True)
            turns = torch.arange(len(owners), device="cpu") - torch.searchsorted(owners, owners)
            most = int(turns.max()) + 1
            places = torch.empty_like(order).index_copy_(0, order, owners * most + turns)
            self._places[index] = names, places.to(held[0].residual.device), most * ranks
        return self._places[index][1:]


def _unpadded(blocks: Tensor, held: Sequence[_Held]) -> list[Tensor]:
    """Each parameter's values. Every one starts a new block, so that no two share a scale."""
    sizes = [len(x.residual) for x in held]
    starts = accumulate((ceil_div(size, BLOCK) * BLOCK for size in sizes), initial=0)
    return [blocks.view(-1)[at : at + size] for at, size in zip(starts, sizes, strict=False)]

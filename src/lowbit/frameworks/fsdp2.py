"""8-bit weights under FSDP2, whose ranks then hold and exchange codes and scales.

FSDP2 has hooks for what a tensor subclass sends. It has none for how one is moved, cut and padded,
and its own ways would each make floats. So an 8-bit weight gets a subclass of `FSDPParam`, which
is FSDP2's record of one parameter. Other parameters pass as before.
"""

from __future__ import annotations

from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit.sharding import dtensors
from lowbit.state.int8 import floats, packing, shards
from lowbit.state.int8.tensor import Int8Weight

#: The private methods below are those of this version.
IS_SUPPORTED = torch.__version__ >= "2.13"


@cache
def let_it_shard_int8() -> None:
    """Without this, as on an older torch, `replicas.refuse_sharding` stops `fully_shard`."""
    if not torch.distributed.is_available() or not IS_SUPPORTED:
        return
    try:
        setup: Any = import_module("torch.distributed.fsdp._fully_shard._fsdp_init")
        groups: Any = import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
        move, plain = setup._move_states_to_device, groups.FSDPParam
    except (ImportError, AttributeError):  # a later torch must still train them without FSDP2
        return
    for_int8 = type("Int8FSDPParam", (_Int8Param, plain), {})

    @wraps(move)
    def move_others(params: list[Tensor], *args: Any, **kwargs: Any) -> None:
        """Of an 8-bit weight only the shard moves, once it has been cut."""
        move([x for x in params if not isinstance(x, Int8Weight)], *args, **kwargs)

    def record_of(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (for_int8 if isinstance(param, Int8Weight) else plain)(param, *args, **kwargs)

    setup._move_states_to_device, groups.FSDPParam = move_others, record_of


class _Int8Param:
    """The methods in which an 8-bit weight's `FSDPParam` differs."""

    def _init_sharded_param(
        self: Any, param: Any, device: torch.device, placement_of: Any, *others: Any
    ) -> None:
        """FSDP2 works out the placement on a stand-in that has no memory."""
        from torch.distributed.fsdp._fully_shard._fsdp_param import _get_orig_param_uid

        base: Any = super()
        base._init_sharded_param(
            _stand_in(param), device, placement_of and (lambda _: placement_of(param)), *others
        )
        if obstacle := self._obstacle(param):
            self._setattr_on_modules(param)
            name = f"{type(self._module_info.module).__name__}.{self._module_info.param_name}"
            raise RuntimeError(f"FSDP2 cannot shard the 8-bit weight {name} {obstacle}")
        self._orig_param_uid = _get_orig_param_uid(param)  # by which it finds a tie that is cut
        self._is_unseen = param.is_unseen
        home = param.device if param.is_meta else "cpu" if self.offload_to_cpu else device
        placed = shards.cut(param, self.sharded_param, torch.device(home))
        self._setattr_on_modules(nn.Parameter(placed, param.requires_grad))
        self.reset_sharded_param()

    def _init_sharded_post_forward_param_metadata(self: Any, param: Int8Weight) -> None:
        base: Any = super()
        base._init_sharded_post_forward_param_metadata(_stand_in(param))

    def _obstacle(self: Any, param: Int8Weight) -> str | None:
        if not param.is_whole:
            return "since it is a view of another; call lowbit.dequantize_weights(model) first"
        if (dim := self.fsdp_placement.dim) != 0:
            return f"on dimension {dim}; have shard_placement_fn give it Shard(0)"
        if self.post_forward_mesh_info not in (None, self.mesh_info):
            return "with a number for reshard_after_forward; use True or False"
        return None

    def reset_sharded_param(self: Any) -> None:
        """Loading or `Module.to` may have replaced the parameter, or left floats in it."""
        param = getattr(self._module_info.module, self._module_info.param_name)
        shard = dtensors.local(param)
        if not isinstance(shard, Int8Weight):
            shard = floats.weight_of(shard)
        if self.pin_memory and not shard.is_meta and not shard.packed.is_pinned():
            shard = Int8Weight(shard.packed.cpu().pin_memory(), shard.shape, shard.dtype)
        shard.is_unseen, shard.views_frozen_weight = self._is_unseen, not param.requires_grad
        param._local_tensor = shard
        self.sharded_param, self._sharding_spec = param, dtensors.description_of(param)

    @property
    def _sharded_local_tensor(self: Any) -> _Exchange:
        """FSDP2 asks for this only to call its hooks."""
        shard = self.sharded_param._local_tensor
        if not isinstance(shard, Int8Weight):
            raise RuntimeError(
                "a sharded 8-bit weight has been replaced by floats; to set its values, use "
                "load_state_dict or copy_()"
            )
        shapes = shard.shape, self.padded_sharded_param_size, self._orig_size
        return _Exchange(shard.packed, *shapes, self._is_unseen)


def _stand_in(param: Tensor) -> nn.Parameter:
    empty = torch.empty(param.shape, dtype=param.dtype, device="meta")
    return nn.Parameter(empty, param.requires_grad)


class _Exchange(NamedTuple):
    """FSDP2's hooks for an all-gather. Each rank sends the packed bytes of an equal shard."""

    packed: Tensor
    shape: torch.Size
    padded_shape: torch.Size
    whole_shape: torch.Size
    is_unseen: bool

    def to(self, device: torch.device, non_blocking: bool = False) -> _Exchange:
        return self._replace(packed=self.packed.to(device, non_blocking=non_blocking))

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        if self.shape == self.padded_shape:
            return (self.packed,), None
        sent = self.packed.new_zeros(packing.packed_size(self.padded_shape))
        padded = packing.parts_of(sent, self.padded_shape)
        for name, part in packing.parts_of(self.packed, self.shape).items():
            padded[name][: len(part)].copy_(part)
        return (sent,), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Int8Weight, list[Tensor]]:
        """FSDP2 frees the bytes after each use, and gives `out` new memory for the next."""
        [gathered] = outputs
        if out is None:
            out = Int8Weight(
                packing.zeros(self.whole_shape, gathered.device), self.whole_shape, dtype
            )
            out.is_unseen = self.is_unseen
        # Through `.data`, since a compiled backward would take this for a change of the weight.
        packing.join(gathered, self.padded_shape, out.packed.data, self.whole_shape)
        gathered.untyped_storage().resize_(0)  # or the weight would be held twice while it is used
        return out, [out.packed]

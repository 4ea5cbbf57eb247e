"""`offload_model`: FSDP2's CPU offload on one rank, for a model that is larger than its GPU."""

from __future__ import annotations

import gc
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowbit.frameworks import fsdp2
from lowbit.sharding import dtensors
from lowbit.state.int8.tensor import is_int8
from lowbit.state.torch_private import tree_leaves, tree_map
from lowbit.weights.selection import is_sharded, modules_named


def offload_model(
    model: nn.Module,
    device: torch.device | str | int | None = None,
    blocks: Iterable[nn.Module | str] | None = None,
) -> nn.Module:
    """Keep the model in host memory, and bring each block to the device while it computes.

    Gradients, optimizer state and the step are then on the host too. The model is changed in place
    and gets new parameters, so call this after `quantize_weights` and before building the
    optimizer. Its `state_dict()` holds plain floats. No launcher is needed: a process group of one
    rank is started if there is none.

    Args:
        model: its buffers move to the device. Parameters outside the blocks, such as embeddings,
            are there for the whole of each forward and backward pass.
        device: a CUDA device, which becomes the current one, or "cpu". By default it is the
            current CUDA device, or the CPU if there is none.
        blocks: the modules that go to the device one at a time, or their names. A name may have
            wildcards. By default they are those of the classes in transformers'
            `_no_split_modules`.

    Returns:
        The same model.

    Raises:
        ValueError: if the device, the blocks or a parameter does not suit, the model is sharded,
            the process has several ranks, or torch is older than 2.10, or than 2.13 for 8-bit
            weights. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"offload_model takes a torch.nn.Module, not a {type(model).__name__}")
    target = _device(device)
    _check_model(model)
    units = [*_blocks(model, blocks), model]
    _check_units(units)

    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard, register_fsdp_forward_method

    mesh, policy = _mesh_of_one(target), CPUOffloadPolicy(pin_memory=target.type != "cpu")
    replaced: list[weakref.ref[nn.Parameter]] = []
    for unit in units:
        old = [x for x in unit.parameters() if not is_sharded(x)]
        unit.register_forward_hook(_without_views)
        fully_shard(unit, mesh=mesh, offload_policy=policy, reshard_after_forward=True)
        unit.register_forward_pre_hook(_gather_outside_inference_mode, prepend=True)
        replaced += map(weakref.ref, old)  # not earlier: a patch could then not convert them
        del old
    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_state_dict_post_hook(_save_plain)
            module.register_load_state_dict_pre_hook(_load_plain)
    if hasattr(model, "generate"):  # it may go round the model's own forward
        register_fsdp_forward_method(model, "generate")
    vars(model)["_apply"] = partial(_stay_in_place, weakref.ref(model), target)
    _warn_if_still_held(replaced)
    return model


def _device(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device("cuda", given) if type(given) is int else torch.device(given)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a CUDA device or 'cpu', not {given!r}") from None
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"device must be a CUDA device or 'cpu', not {given!r}")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no device {device}; this process sees {count} CUDA devices")
    return device


def _check_model(model: nn.Module) -> None:
    if torch.__version__ < "2.10":  # an old FSDP2 has even one rank average, which gloo cannot
        raise ValueError(
            f"offload_model needs torch 2.10 or later, and this is {torch.__version__}"
        )
    if not dist.is_available() or not (dist.is_initialized() or hasattr(dist, "HashStore")):
        raise ValueError(
            "offload_model needs torch.distributed and its in-process store, which this build of "
            "torch lacks; on Windows, call init_process_group first"
        )
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if ranks > 1:
        raise ValueError(
            f"offload_model is for one process, and this job has {ranks}; use "
            "fully_shard(..., offload_policy=CPUOffloadPolicy())"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ValueError(f"give offload_model the model itself, and no {type(model).__name__}")
    for name, param in model.named_parameters():
        if is_sharded(param):
            raise ValueError("this model is sharded or offloaded already")
        if param.is_meta:
            raise ValueError(f"{name!r} is on the meta device; load the model on the CPU first")
        if not param.dim() or param.layout is not torch.strided or not param.is_contiguous():
            raise ValueError(
                f"FSDP2 cannot hold {name!r}; make it dense and contiguous, with a dimension"
            )
        if is_int8(param) and not fsdp2.IS_SUPPORTED:
            raise ValueError("offloading 8-bit weights needs torch 2.13 or later")


def _blocks(model: nn.Module, given: Iterable[nn.Module | str] | None) -> list[nn.Module]:
    """Inner ones come first, as FSDP2 needs."""
    if given is None:
        found = default_blocks(model)
    else:
        is_list = isinstance(given, nn.ModuleList | nn.Sequential)
        found = modules_named(model, list(given) if is_list else given, "blocks")
        if tied := next(filter(None, (_tied_to_outside(x, model) for x in found)), None):
            raise ValueError(
                f"{tied!r} is used both inside a block and outside it; leave that block out, or "
                "give one that holds all of its uses"
            )
    blocks = [x for x in model.modules() if x in found and x is not model]
    if not blocks:
        raise ValueError(
            f"found no blocks in this {type(model).__name__}; give the layers that are to go to "
            "the device one at a time, as in blocks=model.layers"
        )
    return sorted(blocks, key=lambda block: len(list(block.modules())))


def default_blocks(model: nn.Module) -> list[nn.Module]:
    """Those that transformers names, unless they share a parameter with the rest."""
    kinds = {kind for x in model.modules() for kind in getattr(x, "_no_split_modules", None) or ()}
    named = (x for x in model.modules() if type(x).__name__ in kinds)
    return [x for x in named if not _tied_to_outside(x, model)]


def _tied_to_outside(block: nn.Module, model: nn.Module) -> str | None:
    """The name of a parameter of the block's that can also be reached without entering it."""
    own, outside = set(block.parameters()), [("", model)] if block is not model else []
    while outside:
        prefix, module = outside.pop()
        for name, param in module.named_parameters(recurse=False):
            if param in own:
                return prefix + name
        outside += [(f"{prefix}{k}.", x) for k, x in module.named_children() if x is not block]
    return None


def _check_units(units: list[nn.Module]) -> None:
    """FSDP2 would raise these only after it has changed some blocks, or in the first forward."""
    taken: set[Tensor] = set()
    for unit in units:
        kind, params = type(unit), set(unit.parameters()) - taken
        if kind.forward is nn.Module.forward:
            raise ValueError(f"a {kind.__name__} has no forward; give modules that are called")
        if len(dtypes := {str(x.dtype) for x in params if x.requires_grad}) > 1:
            raise ValueError(
                f"a {kind.__name__} trains parameters of {' and '.join(sorted(dtypes))}, and FSDP2 "
                "needs one dtype in each block and one outside them; convert them with model.to()"
            )
        taken |= params


def _mesh_of_one(device: torch.device) -> Any:
    """Over gloo, which can also reduce the norms of gradients that are on the host."""
    from torch.distributed.device_mesh import DeviceMesh

    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    with _gloo_on_loopback():
        if not dist.is_initialized():
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        group: Any = dist.group.WORLD
        if "gloo" not in dist.get_backend():
            group = dist.new_group(backend="gloo")
    return DeviceMesh.from_group(group, device.type)


@contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """gloo listens on a port even when it is alone, by default at the host's own address."""
    name, interface = "GLOO_SOCKET_IFNAME", {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if not interface or name in os.environ:
        yield
        return
    os.environ[name] = interface
    try:
        yield
    finally:
        del os.environ[name]


def _stay_in_place(
    reference: weakref.ref[nn.Module],
    device: torch.device,
    convert: Callable[[Tensor], Tensor],
    recurse: bool = True,
) -> nn.Module:
    """The model's `_apply`. Trainer and Accelerate would move all of it to the device."""
    model: Any = reference()
    for dtype in {param.dtype for param in model.parameters()}:
        moved = convert(torch.empty(0, dtype=dtype, device="cpu"))
        if moved.dtype != dtype or moved.device.type not in ("cpu", device.type):
            raise RuntimeError(
                f"an offloaded model cannot become {moved.dtype} on {moved.device}; convert it "
                "before offload_model, and give that the device"
            )
    return cast(nn.Module, model)


def _gather_outside_inference_mode(unit: Any, _: Any) -> None:
    """FSDP2 keeps the tensors of its first gathering, and could never again write to such ones."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            unit.unshard()


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP2 starts its backward."""

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and x.requires_grad and x._base is not None

    if any(map(is_view, tree_leaves(output))):
        return tree_map(lambda x: x.clone() if is_view(x) else x, output)
    return output


def _save_plain(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """The one rank's part is the whole tensor. `keep_vars` asks for the parameter itself."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if state_dict.get(prefix + name, param) is not param:
            state_dict[prefix + name] = dtensors.local(state_dict[prefix + name])


def _load_plain(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """An 8-bit weight has a hook of its own."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        saved: Any = state_dict.get(prefix + name)
        if type(saved) in dtensors.ORDINARY_TYPES and not is_int8(param):
            state_dict[prefix + name] = dtensors.placed_like(saved.detach(), param, saved.shape)


def _warn_if_still_held(replaced: list[weakref.ref[nn.Parameter]]) -> None:
    if any(x() is not None for x in replaced):
        gc.collect()
    if any(x() is not None for x in replaced):
        warnings.warn(
            "offload_model has given the model new parameters, and something still holds the old "
            "ones. If that is an optimizer, it will train nothing: build it after offload_model",
            stacklevel=3,
        )

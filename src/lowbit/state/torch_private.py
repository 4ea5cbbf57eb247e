"""The helpers of torch's that have no public form, from torch 2.6 to 2.13.

Only `_pytree` knows the containers that other libraries have registered, and lets us register
ours. torch.compile needs `return_and_correct_aliasing` to tell which wrapper tensors are views.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map, tree_map_only

# These are torch's own, and are only passed on.
__all__ = [
    "TorchDispatchMode",
    "register_pytree_node",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]


def shares_its_memory(tensor: torch.Tensor) -> bool:
    """Is any other tensor on the same storage? This one and the storage's own object make two."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # torch 2.6 has it only in builds for CUDA
        return _memory_outlives(tensor)
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _memory_outlives(tensor: torch.Tensor) -> bool:
    """Move the tensor to a copy of its memory, and back if something else has kept the old one."""
    old, offset = StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset()
    size, stride = tensor.shape, tensor.stride()
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().clone()
        if (kept := torch.UntypedStorage._new_with_weak_ptr(old.cdata)) is not None:
            tensor.data = tensor.new_empty(0).set_(kept, offset, size, stride)
    return kept is not None


def run_python_kernel(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the function behind a `custom_op` on these arguments, tensor subclasses included."""
    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def cpu_has_bf16_products() -> bool:
    """Will torch multiply bf16 matrices with instructions that are made for them?"""
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return bool(has_instructions and torch.backends.mkldnn.is_available())


def wait_for_collective(result: Any) -> None:
    """A collective's operation may still be writing when it returns this."""
    handle = result[-1] if isinstance(result, tuple) else result
    if not isinstance(handle, torch.ScriptObject):
        tree_map_only(torch.Tensor, torch.ops._c10d_functional.wait_tensor, result)
    elif work := torch.distributed.Work.unbox(handle):
        work.wait()


def written_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that an operation writes to. A collective declares none, and writes its first."""
    if func.namespace == "c10d":
        return [] if func.__name__.startswith("send") else tree_leaves(args[0])
    declared = func._schema.arguments
    given = {**dict(zip((x.name for x in declared), args, strict=False)), **kwargs}
    return tree_leaves(
        [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    )


def backward_id() -> int:
    """That of the backward pass that this thread is running, or else -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def can_queue_callbacks() -> bool:
    """Does `at_end_of_backward` work here? Compiled autograd drops what a hook has queued."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return is_in_backward() and not (compiler and compiler.in_compiled_autograd_region)


def at_end_of_backward(function: Callable[[], None]) -> None:
    """Call it when this backward pass has computed all gradients, after those queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(function)

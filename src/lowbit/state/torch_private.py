"""The helpers of torch's that have no public form, from torch 2.6 to 2.13.

Only `_pytree` knows the containers that other libraries have registered, and lets us register
ours. torch.compile needs `return_and_correct_aliasing` to tell which wrapper tensors are views.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map, tree_map_only

__all__ = [
    "register_pytree_node",
    "return_and_correct_aliasing",
    "shares_its_memory",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]


def shares_its_memory(tensor: torch.Tensor) -> bool:
    """Is any other tensor on the same storage? This one and the storage's own object make two."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2

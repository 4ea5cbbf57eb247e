"""The helpers of torch's that have no public form, from torch 2.6 to 2.13.

Only `_pytree` knows the containers that other libraries have registered, and lets us register
ours. torch.compile needs `return_and_correct_aliasing` to tell which wrapper tensors are views.
"""

from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map, tree_map_only

__all__ = [
    "register_pytree_node",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

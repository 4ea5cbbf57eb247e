"""When each tensor of a forward and backward pass is made and freed, and what it is for."""

import weakref
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowbit.memory import tensors_in

Kind = Literal["activations", "logits", "new_gradients"]

_PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm", "grouped_mm_fallback")
#: Some models loop over their tokens in Python. That would take minutes to follow.
_MOST_MOMENTS = 60_000


@dataclass
class _Allocation:
    size: int
    kind: Kind
    made: int
    freed: int | None = None


class Timeline(TorchDispatchMode):
    """Records all that runs under it. Time is counted in moments, with one for each operation.

    Attributes:
        kind: what the tensors that are now made are for.
        live: the bytes that are now allocated, without the parameters.
        arrivals: by name, the moment at which each parameter's gradient is complete.
        products: by moment, the parameter by which that operation multiplies.
    """

    def __init__(self, params: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kind: Kind = "activations"
        self.moments = self.live = 0
        self.arrivals: dict[str, int] = {}
        self.products: dict[int, str] = {}
        self._names = {_address(param): name for name, param in params.items()}
        self._allocations: list[_Allocation] = []
        self._by_address: dict[int, _Allocation] = {}
        for param in params.values():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._take_gradient)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        result = (_grouped_product if name == "_grouped_mm" else func)(*args, **kwargs or {})
        if func.namespace == "prim" or func.is_view:
            return result
        if self.moments > _MOST_MOMENTS:
            raise ValueError(f"it takes more than {_MOST_MOMENTS:,} operations")
        if name in _PRODUCTS:
            for address in filter(self._names.__contains__, map(_address, tensors_in(args))):
                self.products[self.moments] = self._names[address]
        for tensor in tensors_in(result):
            self._note(tensor)
        self.moments += 1
        return result

    def backward(self, loss: Tensor) -> None:
        """What a node hands to a parameter is a gradient, even while it waits for a tied part."""
        seen, nodes = set(), [loss.grad_fn]
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            inputs = [x for x, _ in node.next_functions]
            nodes += inputs
            params = [i for i, x in enumerate(inputs) if self._is_parameters_node(x)]
            if params:
                node.register_hook(lambda grads, _, at=params: self._mark([grads[i] for i in at]))
        loss.backward()

    def sizes(self, kind: Kind) -> list[int]:
        """The bytes of that kind at each moment."""
        changes = [0] * (self.moments + 1)
        for allocation in self._allocations:
            if allocation.kind == kind:
                changes[allocation.made] += allocation.size
                changes[-1 if allocation.freed is None else allocation.freed] -= allocation.size
        return list(accumulate(changes[:-1]))

    def _is_parameters_node(self, node: Any) -> bool:
        return hasattr(node, "variable") and _address(node.variable) in self._names

    def _note(self, tensor: Tensor) -> None:
        address, storage = _address(tensor), tensor.untyped_storage()
        if address not in self._by_address and address not in self._names:
            self._allocations.append(_Allocation(storage.nbytes(), self.kind, self.moments))
            self._by_address[address] = self._allocations[-1]
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, address)

    def _free(self, address: int) -> None:
        allocation = self._by_address.pop(address)
        allocation.freed = self.moments
        self.live -= allocation.size

    def _mark(self, gradients: list[Tensor | None]) -> None:
        for gradient in tensors_in(gradients):
            self._by_address[_address(gradient)].kind = "new_gradients"

    def _take_gradient(self, param: Tensor) -> None:
        """Each recipe keeps it in a way of its own, so the record ends here."""
        self._mark([param.grad])
        self.arrivals[self._names[_address(param)]] = self.moments
        self.moments += 1
        param.grad = None


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    """torch's own rule for the shape of `_grouped_mm` refuses fp32, which its kernels take."""
    groups = (len(offsets),) if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])

"""Two ways to compute small values: with torch anywhere, or for matrices on the CPU in one call."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lowbit.backends.eager import OPERATIONS
from lowbit.backends.jobs import Column, Inputs, Slices
from lowbit.engine.sums import widest_float
from lowbit.formats.base import Per
from lowbit.ir.expr import Expr

if TYPE_CHECKING:
    from lowbit.backends.cpu.small_kernel import SmallKernel

#: The values that one step has so far.
Known: TypeAlias = dict[Expr, Tensor]
#: It adds its results to those.
Arithmetic: TypeAlias = Callable[[Known, Inputs], None]


class Problem(NamedTuple):
    results: tuple[Expr, ...]
    #: The loads, which are among the `Inputs`, and the passes' means, which are `Known`.
    given: tuple[tuple[Expr, Per], ...]


class Stack(NamedTuple):
    """So many parameters of one shape. If a rule uses no rows or columns, the shape is empty."""

    size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def shape_for(self, per: Per) -> tuple[int, ...]:
        summed = per.summed_dims(len(self.shape))
        return self.size, *(1 if dim in summed else n for dim, n in enumerate(self.shape))

    def finished(self, node: Expr, mean: Tensor) -> Tensor:
        """That node's value, from the mean in the widest float."""
        return (mean.sqrt() if node.detail.is_root else mean).to(self.dtype)


def arithmetic_for(problem: Problem, stack: Stack, backend: str) -> Arithmetic:
    is_matrix = len(stack.shape) == 2 and 0 not in stack.shape
    can_compile = stack.device.type == "cpu" and stack.dtype == torch.float32 and backend != "torch"
    if problem.results and is_matrix and can_compile and (kernel := _checked_kernel(problem)):
        return Compiled(kernel, stack)
    return WithTorch(problem, stack)


class WithTorch:
    """One operation for each node, on all the parameters at once."""

    def __init__(self, problem: Problem, stack: Stack) -> None:
        self._stack, self._given = stack, dict(problem.given)
        self._constants: Known = {}
        #: In order. Each takes the values of its node's arguments, or with none the `Inputs`.
        self._functions: dict[Expr, Callable[..., Tensor]] = {}
        for node in problem.results:
            self._visit(node)

    def __call__(self, known: Known, inputs: Inputs) -> None:
        known.update(self._constants)
        for node, function in self._functions.items():
            if node not in known:
                args = map(known.__getitem__, node.args) if node.args else [inputs]
                known[node] = function(*args)

    def _visit(self, node: Expr) -> None:
        if node.op == "const":
            dtype, device = self._stack.dtype, self._stack.device
            dtype = dtype if node.kind == "float" else torch.int32
            self._constants[node] = torch.full((), node.detail, dtype=dtype, device=device)
        elif node not in self._functions and not (node.op == "mean" and node in self._given):
            for arg in node.args:
                self._visit(arg)
            self._functions[node] = self._function_for(node)

    def _function_for(self, node: Expr) -> Callable[..., Tensor]:
        match node.op:
            case "scalar":
                return partial(self._scalar, node.detail)
            case "load":
                return partial(self._load, node, self._stack.shape_for(self._given[node]))
            case "mean":
                dims = node.detail.per.summed_dims(len(self._stack.shape))
                return partial(self._mean, node, [dim + 1 for dim in dims])
            case "fma":  # torch may fuse in some lanes only, and so by a value's place in the batch
                return lambda a, b, c: a * b + c
            case "to_float":
                return partial(Tensor.to, dtype=self._stack.dtype)
            case op:
                return OPERATIONS[op]

    def _mean(self, node: Expr, dims: list[int], values: Tensor) -> Tensor:
        wide = values.to(widest_float(self._stack.device))
        return self._stack.finished(node, wide.mean(dims, True) if dims and wide.dim() else wide)

    def _load(self, node: Expr, shape: tuple[int, ...], inputs: Inputs) -> Tensor:
        column = inputs.tensors[node.detail.name]
        stacked = torch.stack([column[i] for i in range(self._stack.size)])
        return stacked.to(self._stack.device).view(shape)

    def _scalar(self, name: str, inputs: Inputs) -> Tensor:
        dtype, device = self._stack.dtype, self._stack.device
        full = partial(torch.full, (), dtype=dtype, device=device)
        given = (scalars[name] for scalars in inputs.scalar_sets)
        values = [
            x.to(device, dtype).reshape(()) if isinstance(x, Tensor) else full(x) for x in given
        ]
        if len(values) == 1:
            return values[0]
        for_each = torch.stack([values[i] for i in inputs.scalar_set_of_job])
        return for_each.view(self._stack.shape_for(Per.TENSOR))


class Compiled:
    def __init__(self, kernel: SmallKernel, stack: Stack) -> None:
        self._kernel, self._stack = kernel, stack
        self._shapes = {node: stack.shape_for(kernel.pers[node]) for node in kernel.results}

    def __call__(self, known: Known, inputs: Inputs) -> None:
        _, shape, dtype, device = self._stack
        columns: list[Column] = [
            inputs.tensors[node.detail.name]
            if node.op == "load"
            else Slices.of_each_row(known[node].contiguous())
            for node in self._kernel.given
        ]
        results = {x: torch.empty(n, dtype=dtype, device=device) for x, n in self._shapes.items()}
        self._kernel.run(shape, [*columns, *map(Slices.of_each_row, results.values())], inputs)
        known.update(results)


@cache
def _checked_kernel(problem: Problem) -> SmallKernel | None:
    """None unless it compiles, and agrees with torch on scratch data. That costs only time."""
    try:
        from lowbit.backends.cpu.small_kernel import SmallKernel

        kernel = SmallKernel(problem.results, dict(problem.given))
    except Exception:  # a broken install can fail in any way at all
        return None
    cpu = torch.device("cpu")
    stack, generator = Stack(3, (37, 21), torch.float32, cpu), torch.Generator(cpu).manual_seed(0)
    random = partial(torch.rand, generator=generator, dtype=stack.dtype, device=cpu)
    given = {node: random(stack.shape_for(per)) + 0.5 for node, per in problem.given}
    loads = {node.detail.name: [*x] for node, x in given.items() if node.op == "load"}
    sets = [{node.detail: float(random(())) for node in kernel.scalars} for _ in range(2)]
    found, expected, inputs = dict(given), dict(given), Inputs(loads, sets, [1, 0, 1], [0] * 3)
    Compiled(kernel, stack)(found, inputs)
    WithTorch(problem, stack)(expected, inputs)
    agrees = (found[x].allclose(expected[x], 1e-5, 1e-6, equal_nan=True) for x in problem.results)
    return kernel if all(agrees) else None

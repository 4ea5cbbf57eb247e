"""Two ways to spend less memory on gradients."""

from __future__ import annotations

from typing import Any

import torch

from lowbit.backends.tensors import overlapping
from lowbit.engine.checks import check_parameter, usable_gradient
from lowbit.engine.frameworks import unwrapped
from lowbit.engine.modes.accumulator import Accumulator
from lowbit.engine.modes.base import Mode
from lowbit.engine.stepping import take_step
from lowbit.optim.base import Optimizer
from lowbit.state.dtensors import local, placed_like
from lowbit.state.options import Precision


class Handle:
    """Ends a gradient mode: call `remove()`, or use it in a `with` statement."""

    def __init__(self, kind: type[Mode], opt: torch.optim.Optimizer) -> None:
        optimizer = unwrapped(opt, only_transparent=True)
        if not isinstance(optimizer, Optimizer):
            found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise TypeError(f"{kind.name} takes a lowbit optimizer, not a {found}")
        self._mode = kind(optimizer)

    def remove(self) -> None:
        """Gradients go to `.grad` again, with any that were waiting for a step."""
        self._mode.remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def step_in_backward(opt: torch.optim.Optimizer) -> Handle:
    """Step each parameter as soon as its gradient is complete, and then free the gradient.

    Nothing can be clipped in this mode: `clip_grad_norm_` finds no gradients. Keep the usual
    loop, `opt.step()` included; the result is the same to the bit. Once backward has run, the
    step cannot be skipped. A checkpointed function must not read a detached weight of a later
    layer: when it is recomputed, that one has stepped.

    Args:
        opt: a lowbit optimizer, or a framework's wrapper of one.

    Raises:
        RuntimeError: here or in backward, with `max_grad_norm`, a trainer that clips, DDP, a
            GradScaler, a pipeline schedule that scales gradients, or a CUDA graph's capture.
            At a parameter's second gradient before `step()`, as with gradient accumulation.
            In `step()`, if a hyperparameter has changed since backward.

    >>> import lowbit
    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> optimizer = lowbit.SGD([weight], lr=0.5)
    >>> with lowbit.step_in_backward(optimizer):
    ...     weight.sum().backward()
    ...     print(weight.tolist(), weight.grad)
    ...     optimizer.step()
    [-0.5, -0.5] None
    """
    return Handle(_StepInBackward, opt)


def quantize_gradients(opt: torch.optim.Optimizer) -> Handle:
    """Add each gradient to a sum of one byte per element, without bias, and then free it.

    `clip_grad_norm_` finds no gradients in this mode and clips nothing, so give the optimizer
    `max_grad_norm` instead. `opt.step()` reads the sums and clears them, as `opt.zero_grad()`
    does and `model.zero_grad()` does not. Several micro-batches may come first, each of which
    adds a little rounding noise.

    Args:
        opt: a lowbit optimizer, or a framework's wrapper of one.

    Raises:
        RuntimeError: here or in backward, with DDP, a GradScaler, a pipeline schedule that
            scales gradients, or a CUDA graph's capture. Also with a trainer that clips, unless
            the optimizer has `max_grad_norm`.

    >>> import lowbit
    >>> weight = torch.nn.Parameter(torch.zeros(64, 64))
    >>> optimizer = lowbit.SGD([weight], lr=0.5)
    >>> with lowbit.quantize_gradients(optimizer):
    ...     for micro_batch in range(2):
    ...         weight.sum().backward()
    ...     optimizer.step()
    >>> weight.unique().tolist()
    [-1.0]
    """
    return Handle(_QuantizeGradients, opt)


class _StepInBackward(Mode):
    name = "step_in_backward"

    def __init__(self, optimizer: Optimizer) -> None:
        self._stepped: set[torch.Tensor] = set()
        self._settings: list[dict[str, Any]] = []  # of each group, when this backward began
        _refuse_clipping(optimizer)
        super().__init__(optimizer)

    def _take(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        _refuse_clipping(optimizer)
        self._refuse_second_gradient(optimizer, param)
        if not self._stepped:
            self.attach(optimizer)
            self._settings = _settings(optimizer)
        take_step(optimizer, self._listings.get(param, ()))
        self._stepped.add(param)

    def step(self, optimizer: Optimizer) -> None:
        _refuse_clipping(optimizer)
        self.attach(optimizer)
        left = [param for param in self._listings if param.grad is not None]
        self._check_for_earlier_graph(bool(left))
        for param in left:
            self._refuse_second_gradient(optimizer, param)
        used, self._stepped, self._settings = self._settings, set(), []
        for before, now in zip(used, _settings(optimizer), strict=False):
            if changed := [key for key in before if before[key] != now[key]]:
                raise RuntimeError(
                    f"{changed[0]!r} changed after backward, in which step_in_backward had "
                    "already stepped with the old value; set it before backward"
                )
        take_step(optimizer, optimizer._numbered())  # gradients that no hook has seen
        for param in left:
            param.grad = None

    def zero_grad(self) -> None:
        """A step that has been taken cannot be called off."""

    def _refuse_second_gradient(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        if param in self._stepped:
            self._check_company(optimizer)
            raise RuntimeError(
                f"{optimizer._describe(self._listings[param][0][0])} has a second gradient "
                "before step(), and step_in_backward has stepped with the first. To accumulate "
                "gradients use quantize_gradients, and checkpoint with use_reentrant=False"
            )

    def _check_parameters(self, optimizer: Optimizer) -> None:
        params = {local(param): number for number, _, param in optimizer._numbered()}
        dense = (p for p in params if p.layout is torch.strided and p.is_contiguous())
        if (shared := overlapping([p for p in dense if p.numel() and p.data_ptr()])) is not None:
            raise RuntimeError(
                f"{optimizer._describe(params[shared])} shares memory with another, which would "
                "change it while backward needs it; tie weights by using one Parameter"
            )


def _refuse_clipping(optimizer: Optimizer) -> None:
    if optimizer.defaults["max_grad_norm"] is not None:
        raise RuntimeError(
            "step_in_backward cannot work with max_grad_norm: the norm is known only after "
            "backward. quantize_gradients can"
        )


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    def comparable(value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # reading one on a device would wait for it
            return value.tolist() if value.is_cpu else (id(value), value._version)
        return list(map(comparable, value)) if isinstance(value, list | tuple) else value

    keys = (*optimizer.defaults, "betas")  # Muon has those only in its groups for AdamW
    return [{key: comparable(group.get(key)) for key in keys} for group in optimizer.param_groups]


class _QuantizeGradients(Mode):
    name = "quantize_gradients"

    def __init__(self, optimizer: Optimizer) -> None:
        self._sums: dict[torch.Tensor, Accumulator] = {}
        super().__init__(optimizer)

    def _take(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        assert param.grad is not None
        if not self._sums:  # a wrapper may have replaced the groups since the last step
            self.attach(optimizer)
        number, i, _ = self._listings[param][0]
        state, backend = optimizer.state.get(param, {}), optimizer.defaults["backend"]
        try:
            group = optimizer._settings_for(param, optimizer.param_groups[i])
            check_parameter(param)
            grad = usable_gradient(param, param.grad, optimizer._takes_sparse_gradients)
            total = self._sums.get(param) or Accumulator(param, Precision.of(group), backend)
            steps_taken = int(state.get("step", 0))
            total.add(param, grad, group["seed"], state.get("number", number), steps_taken)
        except ValueError as error:
            which = optimizer._describe(number)
            raise RuntimeError(f"cannot take the gradient of {which}: {error}") from None
        self._sums[param] = total

    def step(self, optimizer: Optimizer) -> None:
        self.attach(optimizer)
        left = [param for param in self._listings if param.grad is not None]
        self._check_for_earlier_graph(bool(left))
        if not self._sums.keys().isdisjoint(left):  # DDP writes into .grad after the hook
            self._check_company(optimizer)
        for param in left:  # gradients that no hook has seen
            self._take(optimizer, param)
            param.grad = None
        take_step(optimizer, optimizer._numbered(), self._sums)
        self.zero_grad()

    def zero_grad(self) -> None:
        self._sums.clear()

    def remove(self) -> None:
        while self._sums:
            param, total = self._sums.popitem()
            grad = total.dense().to(getattr(param, "grad_dtype", None) or param.dtype)
            grad = placed_like(grad, param, param.shape)
            param.grad = grad if param.grad is None else grad + param.grad
        super().remove()

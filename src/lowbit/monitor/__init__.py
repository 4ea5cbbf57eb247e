"""Is quantization hurting this run, and where?

`shadow` steps a sample of each tensor in fp32, `layers` judges the result, and `display` shows it.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch

from lowbit.monitor import display
from lowbit.monitor.layers import Layer, judged
from lowbit.monitor.shadow import Shadow
from lowbit.optim.wrapped import lowbit_optimizer_in
from lowbit.state.int8.tensor import is_int8


class Monitor:
    """Steps a sample of every parameter in fp32 too, and compares. Training is unchanged.

    Print it for a table and a verdict. It can be attached at any time, and lasts until `remove()`
    or the end of a `with` statement. Reading it waits for the device; stepping does not.

    Args:
        opt: a lowbit optimizer, or a framework's wrapper of one.
        model: gives the parameters their names.

    Examples:
        >>> import lowbit
        >>> model = torch.nn.Linear(512, 512)
        >>> optimizer = lowbit.AdamW(model.parameters())
        >>> monitor = lowbit.Monitor(optimizer, model)
        >>> for _ in range(30):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 512)).square().mean().backward()
        ...     optimizer.step()
        >>> monitor.layers()["weight"].drift < 0.05, monitor.suggestions()
        (True, {})
    """

    def __init__(self, opt: Any, model: torch.nn.Module) -> None:
        optimizer = lowbit_optimizer_in(opt, "Monitor")
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"Monitor takes the model second, not a {type(model).__name__}")
        if optimizer.step_engine.watcher:
            raise RuntimeError("this optimizer has a Monitor already; remove that one first")
        self._engine, self._model = weakref.ref(optimizer.step_engine), model
        self._shadow = optimizer.step_engine.watcher = shadow = Shadow()
        self._hook = optimizer.register_step_post_hook(lambda *_: shadow.end_step())

    def layers(self) -> dict[str, Layer]:
        """By name, each parameter that has stepped since the start or the last `reset`."""
        names: dict[torch.Tensor, str] = {
            param: name for name, param in self._model.named_parameters()
        }
        found = {x.param: judged(x) for x in self._shadow.readings()}
        unnamed = (param for param in found if param not in names)
        names |= {param: f"unnamed {i}" for i, param in enumerate(unnamed)}
        return {name: found[param] for param, name in names.items() if param in found}

    def suggestions(self) -> dict[str, dict[str, Any]]:
        """For each layer that is being hurt, the group settings that would help."""
        return {name: x.suggestion for name, x in self.layers().items() if x.suggestion}

    def metrics(self) -> dict[str, float]:
        """A flat dict for TensorBoard or W&B, with keys such as "lowbit/drift/head.weight"."""
        return {
            f"lowbit/{key}/{name}": float(value)
            for name, layer in self.layers().items()
            for key, value in layer._asdict().items()
            if isinstance(value, int | float) and key != "steps"
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of each layer's error and drift. It needs the `plot` extra."""
        display.plot(self.layers(), path)

    def reset(self) -> None:
        """Start the figures afresh. The fp32 state goes on."""
        self._shadow.reset()

    def remove(self) -> None:
        """Stop following. The figures can still be read."""
        if (engine := self._engine()) and engine.watcher is self._shadow:
            engine.watcher = None
        self._hook.remove()

    @property
    def nbytes(self) -> int:
        """The memory of its samples."""
        return self._shadow.nbytes

    def __str__(self) -> str:
        layers = self.layers()
        named = self._model.named_parameters()
        int8_names = [name for name, x in named if is_int8(x) and name in layers]
        return display.table(layers) + f"\n\n{display.verdict(layers, int8_names)}" * bool(layers)

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

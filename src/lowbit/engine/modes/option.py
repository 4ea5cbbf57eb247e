"""The optimizer's option `gradients`, which chooses a mode without a handle."""

from collections.abc import Callable, Mapping
from typing import Any

from lowbit.engine.engine import Engine
from lowbit.engine.modes.base import Mode
from lowbit.engine.modes.in_backward import StepInBackward
from lowbit.engine.modes.quantized import QuantizeGradients
from lowbit.state.contents import Contents
from lowbit.state.options import choice

_MODES: dict[str, type[Mode]] = {"quantized": QuantizeGradients, "backward": StepInBackward}


def follow_option(
    engine: Engine, defaults: Mapping[str, Any], current: Callable[[], Contents]
) -> None:
    """Start or end a mode, if the option has changed since this engine last followed it."""
    if defaults["gradients"] == engine.gradients_option:
        return
    wanted = choice(defaults, "gradients", (None, *_MODES))
    if engine.gradients_option and engine.mode:
        engine.mode.remove()
    if wanted and not isinstance(engine.mode, _MODES[wanted]):  # a handle may have started it
        _MODES[wanted](engine, current)
    engine.gradients_option = wanted

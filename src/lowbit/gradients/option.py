"""The optimizer's option `gradients`, which chooses a mode without a handle."""

from collections.abc import Callable

from lowbit.engine.engine import Engine
from lowbit.gradients.in_backward import StepInBackward
from lowbit.gradients.mode import Mode, mode_of
from lowbit.gradients.summing import QuantizeGradients
from lowbit.state.optimizer_view import OptimizerView
from lowbit.state.options import choice

_MODES: dict[str, type[Mode]] = {"quantized": QuantizeGradients, "backward": StepInBackward}


def follow_option(engine: Engine, current_view: Callable[[], OptimizerView]) -> Mode | None:
    """Start or end a mode, if the option has changed. Returns the mode that is then in force."""
    mode, defaults = mode_of(engine), current_view().defaults
    if defaults["gradients"] == (mode and mode.option):
        return mode
    wanted = choice(defaults, "gradients", (None, *_MODES))
    if mode and mode.option:
        mode.remove()
    if not wanted:
        return None
    if not isinstance(mode := mode_of(engine), _MODES[wanted]):  # a handle may have started it
        mode = _MODES[wanted](engine, current_view)
    mode.option = wanted
    return mode

"""The base class: all that an optimizer is, apart from its rule."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, overload

import torch
from torch._compile import _disable_dynamo  # the public one imports the whole compiler
from torch.optim.optimizer import ParamsT

from lowbit import options
from lowbit.backends import fork
from lowbit.backends.base import Scalars
from lowbit.checkpoint import VERSION, VERSION_KEY
from lowbit.checkpoint.entry import BOOKKEEPING, refresh_shape
from lowbit.checkpoint.exporter import dense_state_dict
from lowbit.checkpoint.importer import read_checkpoint
from lowbit.formats import SCHEMES, register
from lowbit.formats.base import Slot
from lowbit.optim import engines, master, modes
from lowbit.optim.hyperparameters import Group, check_range
from lowbit.optim.routine import Routine
from lowbit.optim.stepping import Listing, Watcher, take_step
from lowbit.options import Precision
from lowbit.rule import Rule

_UNSUPPORTED = {
    "capturable": "a replay would repeat one step's bias correction and rounding noise. "
    "Capture forward and backward, and call step() outside the graph",
    "differentiable": "rounding has no gradient",
}


#: Every optimizer takes these, whether or not its own signature names them.
_HINTS = ("foreach", "fused")
_RESERVED = (*BOOKKEEPING, "weight", "grad")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a `Rule` on low-bit state.

    A subclass gives `slots`, `rule` and `scalars`, and perhaps `check`.

    It needs nothing but `defaults`, `param_groups` and `state`, and looks at each tensor
    afresh at every step, so frameworks may copy it, swap its parameters or write its state.

    Args:
        params: parameters or groups.
        hyperparameters: the algorithm's own defaults, "lr" among them.
        chosen: the caller's other keyword arguments: `lowbit.options.Options`, and `maximize`.

    Attributes:
        grad_norm: with `max_grad_norm`, the last step's norm before clipping, as a tensor.
    """

    #: Every slot that the algorithm's rules can have.
    slots: ClassVar[tuple[Slot, ...]]
    grad_norm: torch.Tensor | None = None

    _takes_sparse_gradients: ClassVar[bool] = False
    _mode: modes.Mode | None = None
    _routine: Routine | None = None
    _watcher: Watcher | None = None

    def __init__(self, params: ParamsT, hyperparameters: Group, chosen: Mapping[str, Any]) -> None:
        for key in chosen.keys() - {*options.DEFAULTS, *_HINTS, "maximize"}:
            hint = f"; did you mean {meant!r}?" if (meant := options.intended_option(key)) else ""
            raise TypeError(f"{type(self).__name__} got an unexpected argument {key!r}{hint}")
        _check_slots(self.slots)
        defaults = {"maximize": False, **hyperparameters, **options.DEFAULTS, **chosen}
        defaults["scheme"] = options.scheme_name(defaults["scheme"])
        self._check_group(dict(defaults))
        super().__init__(params, defaults)

    def rule(self, group: Group) -> Rule:
        """The group's rule. It is asked for at every step."""
        raise NotImplementedError

    def scalars(self, group: Group, step: int) -> Scalars:
        """The value of each `scalar` of the rule, at step number `step`, which starts at 1."""
        raise NotImplementedError

    def check(self, group: Group) -> None:
        """Raise ValueError for a bad value of anything but `lr` and lowbit's own options."""

    @property
    def _signature_keys(self) -> tuple[str, ...]:
        """Group keys that any checkpoint of this algorithm has, and that of another lacks some."""
        common = (*options.DEFAULTS, *_HINTS, *_UNSUPPORTED, "maximize")
        return tuple(key for key in self.defaults if key not in common)

    def _settings_for(self, param: torch.Tensor, group: Group) -> Group:
        """The group itself, or a copy with settings that this parameter has for itself."""
        return group

    def _goes_by_groups(self) -> bool:
        """Does `_settings_for` give every parameter its group, as that now stands?"""
        return True

    def _slots_for(self, group: Group) -> tuple[Slot, ...]:
        """Those that the group's state may hold."""
        return self.slots

    def _torch_counts_steps(self, group: Group) -> bool:
        """Does a checkpoint of the algorithm's fp32 form hold a "step"?"""
        return True

    def _check_parameter(self, param: torch.Tensor, group: Group) -> None:
        """Raise ValueError if the algorithm is not for such a tensor."""

    def _check_group(self, group: Group, resumed: bool = False) -> None:
        options.keep_codebooks(group)
        options.check(group)
        if encoding := Precision.of(group).encoding:
            for slot in self.slots:
                encoding.format_for(slot)  # raises if the scheme cannot hold it
        # A schedule can overshoot zero, and what a run saved must load.
        check_range("lr", group["lr"], signed=resumed)
        self.check(group)
        for key, reason in _UNSUPPORTED.items():
            if group.get(key):
                raise ValueError(f"{key}=True is not supported, only False: {reason}")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._drop_unsaved(param_group)
            for key in param_group.keys() - self.defaults.keys():
                if meant := options.intended_option(key):
                    message = f"the group key {key!r} has no effect; did you mean {meant!r}?"
                    warnings.warn(message, stacklevel=2)
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self._make_plain(param_group)
        param_group[VERSION_KEY] = VERSION
        try:
            for param in param_group["params"]:
                engines.check_not_fsdp1(param)
                self._check_parameter(param, param_group)
            if self._mode:
                self._mode.attach(self)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise

    def _make_plain(self, group: Group) -> None:
        """Make a group fit to save, whatever has been written into it."""
        self._drop_unsaved(group)
        options.keep_codebooks(group)

    def _drop_unsaved(self, group: Group) -> None:
        """torch and wrappers copy every default into groups, but these must not be saved."""
        for key in options.UNSAVED_OPTIONS:
            if group.pop(key, self.defaults[key]) != self.defaults[key]:
                raise ValueError(
                    f"{key} is an option of the whole optimizer, not of a group; "
                    f"to change it, set optimizer.defaults[{key!r}]"
                )

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_disable_dynamo  # the step is compiled already
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. If any parameter is unfit, raise before any weight has changed."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"step() cannot be captured in a CUDA graph: {_UNSUPPORTED['capturable']}"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), fork.serial_in_child():
            modes.check_no_rival(self)
            if self._mode:
                self._mode.step(self)
            elif not (self._routine and self._routine.step(self)):
                self._routine = Routine.after(self, *take_step(self, self._numbered()))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._mode:
            self._mode.zero_grad()

    def _numbered(self) -> Iterator[Listing]:
        pairs = ((i, p) for i, group in enumerate(self.param_groups) for p in group["params"])
        return ((number, i, param) for number, (i, param) in enumerate(pairs))

    def _describe(self, number: int) -> str:
        _, i, param = list(self._numbered())[number]
        position = number - sum(len(group["params"]) for group in self.param_groups[:i])
        names = self.param_groups[i].get("param_names")
        label = repr(names[position]) if names else f"{position} of group {i}"
        return f"parameter {label} with shape {tuple(param.shape)}"

    def state_dict(self) -> dict[str, Any]:
        for param, state in self.state.items():
            refresh_shape(state, param)
        for group in self.param_groups:
            self._make_plain(group)
        return super().state_dict()

    def dense_state_dict(self) -> dict[str, Any]:
        """A copy of the state in full precision, under torch's keys. `torch.optim` loads it."""
        return dense_state_dict(self)

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter in at least fp32, with the precision that `master_bits` adds."""
        return master.read(self, param)

    def set_master_weight(self, param: torch.Tensor, values: torch.Tensor) -> None:
        """Set the parameter to the values, keeping as much of them as `master_bits` allows.

        Call it after `load_state_dict`, which replaces the residuals along with all other state.
        """
        master.write(self, param, values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state dict, with its format, or another's, converted to the live format.

        That may be from `torch.optim`, bitsandbytes or torchao.

        Raises:
            ValueError: if any of it does not fit. The optimizer is then unchanged.
        """
        if not isinstance(state_dict, dict):
            raise ValueError(f"a state dict is a dict, not a {type(state_dict).__name__}")
        state: dict[torch.Tensor, dict[str, Any]] = {}

        # torch would cast codes and scales to the parameter's dtype. So the state goes around
        # it: taken out after the user's pre-hooks, and put in before the user's post-hooks.
        def take_out(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = read_checkpoint(self, saved)
            state.update(loaded)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        for group in self.param_groups:
            options.keep_codebooks(group)
        # A deep copy of a parameter loses its attributes, and with them its pin.
        pinned = [param for _, _, param in self._numbered() if options.is_pinned(param)]
        codebook = SCHEMES[self.defaults["scheme"]].codebook  # perhaps no group holds it
        return {**super().__getstate__(), "pinned": pinned, "codebook": codebook}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for param in state.pop("pinned", ()):
            options.pin(param)
        if codebook := state.pop("codebook", None):
            register(codebook)
        super().__setstate__(state)
        for group in self.param_groups:
            options.keep_codebooks(group)


def _check_slots(slots: tuple[Slot, ...]) -> None:
    names = [slot.name for slot in slots]
    for slot in slots:
        if not slot.name.isidentifier() or slot.name in _RESERVED or names.count(slot.name) > 1:
            raise ValueError(
                f"slots need distinct identifiers, other than {_RESERVED}, not {slot.name!r}"
            )
        if slot.squared and (slot.signed or slot.over):
            raise ValueError(f"{slot.name!r} is squared, so it needs signed=False and no `over`")
        if (slot.over or slot.slow) and slot.over not in [s.name for s in slots if s.squared]:
            raise ValueError(f"{slot.name!r} must be over a squared slot, not {slot.over!r}")

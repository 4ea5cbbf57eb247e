"""The base class: all that an optimizer is, apart from its rule."""

from __future__ import annotations

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, overload

import torch
from torch._compile import _disable_dynamo  # the public one imports the whole compiler
from torch.optim.optimizer import ParamsT

from lowbit.backends import fork
from lowbit.backends.base import Scalars
from lowbit.checkpoint import VERSION, VERSION_KEY, exporter
from lowbit.checkpoint.importer import read_checkpoint
from lowbit.engine import frameworks
from lowbit.engine.checks import check_parameter
from lowbit.engine.eps_watch import EpsWatch
from lowbit.engine.modes import base as modes
from lowbit.engine.noise_number import ReplayWatch
from lowbit.engine.routine import Routine
from lowbit.engine.rule import Rule
from lowbit.engine.stepping import Listing, Watcher, take_step
from lowbit.formats import SCHEMES, register
from lowbit.formats.base import Slot
from lowbit.optim.hyperparameters import Group, check_range
from lowbit.state import master, options
from lowbit.state.dense import dense_state
from lowbit.state.keys import BOOKKEEPING
from lowbit.state.options import Precision
from lowbit.state.parameter_state import ParameterState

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

    defaults = frameworks.GuardedDefaults()
    _takes_sparse_gradients: ClassVar[bool] = False
    _dense_params: frozenset[torch.Tensor] = frozenset()  # those inside `dense_state`
    _own_defaults: tuple[str, ...] = ()  # the keys of `defaults`, before a wrapper adds its own
    _mode: modes.Mode | None = None
    _replay_watch = ReplayWatch()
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
        self._own_defaults = tuple(defaults)
        super().__init__(params, defaults)
        self.state = defaultdict(ParameterState)
        self._eps_watch = EpsWatch()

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
        return tuple(key for key in self._own_defaults or self.defaults if key not in common)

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
                frameworks.check_not_fsdp1(param)
                self._check_parameter(param, param_group)
            if self._mode:
                self._mode.attach(self)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise

    def _complete_groups(self) -> None:
        """Groups can come in around `add_param_group`: appended by hand, or a wrapper's copies."""
        # torch adds "differentiable" to `defaults` whenever it loads.
        left_out = {*options.UNSAVED_OPTIONS, *({"differentiable"} - set(self._own_defaults))}
        expected = (self.defaults.keys() - left_out) | {VERSION_KEY}
        for group in self.param_groups:
            if not group.keys() >= expected:
                params = group["params"]
                if not isinstance(params, list):
                    group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
                defaults = {**self._defaults_for(group), VERSION_KEY: VERSION}
                group |= {k: x for k, x in defaults.items() if k not in left_out} | group

    def _defaults_for(self, group: Group) -> Group:
        """The values of the keys that the group leaves out."""
        return self.defaults

    def _refuse_inside_dense_state(self, what: str) -> None:
        if self._dense_params:
            raise RuntimeError(f"{what} cannot happen inside `with optimizer.dense_state():`")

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
            self._complete_groups()
            self._watch_eps()
            modes.check_no_rival(self)
            if self._mode:
                self._mode.step(self)
            elif not (self._routine and self._routine.step(self)):
                self._routine = Routine.after(self, *take_step(self, self._numbered()))
        return loss

    def _watch_eps(self) -> None:
        if not self.state:  # no earlier eps has left a mark
            self._eps_watch = EpsWatch()
        self._eps_watch.check(self.param_groups, self.rule)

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
        """Raises ValueError if other code has left something that could not be loaded again."""
        self._refuse_inside_dense_state("saving")
        # As a hook, this runs after the user's own.
        with self.register_state_dict_pre_hook(lambda _: exporter.make_fit_to_save(self)):
            return super().state_dict()

    def dense_state_dict(self) -> dict[str, Any]:
        """A copy of the state in full precision, under torch's keys. `torch.optim` loads it."""
        return exporter.dense_state_dict(self)

    def dense_state(self, *params: torch.Tensor) -> AbstractContextManager[None]:
        """Inside this `with` block, the parameters' state is as torch.optim keeps it.

        `state[param]` then holds "step", and fp32 tensors under torch's keys. Code written for
        torch may read, slice or replace them, and may swap or resize parameters. They are
        quantized again at the end of the block. With no argument, it is for every parameter.

        Raises:
            ValueError: at the end, if some state does not fit its parameter. Then, and after
                an error in the block, the old state is back, unless parameters have been
                swapped or resized.

        >>> import lowbit
        >>> weight = torch.nn.Parameter(torch.zeros(64, 128))
        >>> optimizer, weight.grad = lowbit.AdamW([weight]), torch.ones(64, 128)
        >>> optimizer.step()
        >>> with optimizer.dense_state(weight):
        ...     print(optimizer.state[weight]["exp_avg"][:32].zero_().shape)
        torch.Size([32, 128])
        """
        return dense_state(self, params)

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter in at least fp32, with the precision that `master_bits` adds."""
        check_parameter(param)
        return master.read(self, param)

    def set_master_weight(self, param: torch.Tensor, values: torch.Tensor) -> None:
        """Set the parameter to the values, keeping as much of them as `master_bits` allows.

        Call it after `load_state_dict`, which replaces the residuals along with all other state.
        """
        check_parameter(param)
        master.write(self, param, values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state dict, with its format, or another's, converted to the live format.

        That may be from `torch.optim`, bitsandbytes or torchao.

        Raises:
            ValueError: if any of it does not fit. The optimizer is then unchanged.
        """
        if not isinstance(state_dict, dict):
            raise ValueError(f"a state dict is a dict, not a {type(state_dict).__name__}")
        self._refuse_inside_dense_state("loading")
        self._complete_groups()
        state: dict[Any, Any] = {}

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
        self._replay_watch = self._replay_watch.after_loading(self.param_groups, self.state)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_dense_state("copying or pickling")
        self._complete_groups()
        for group in self.param_groups:
            options.keep_codebooks(group)
        # A deep copy of a parameter loses its attributes, and with them its pin.
        pinned = [param for _, _, param in self._numbered() if options.is_pinned(param)]
        codebook = SCHEMES[self.defaults["scheme"]].codebook  # perhaps no group holds it
        ours = {"pinned": pinned, "codebook": codebook, "_own_defaults": self._own_defaults}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for param in state.pop("pinned", ()):
            options.pin(param)
        if codebook := state.pop("codebook", None):
            register(codebook)
        super().__setstate__(state)
        for group in self.param_groups:
            options.keep_codebooks(group)
        if isinstance(self.state, defaultdict):
            self.state.default_factory = ParameterState
        for key, value in self.state.items():
            if isinstance(key, torch.Tensor) and type(value) in (dict, OrderedDict):
                self.state[key] = ParameterState(value)
        self._eps_watch = EpsWatch()
        self._eps_watch.check(self.param_groups, self.rule)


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

"""The base class: all that an optimizer is, apart from its rule."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from lowbit.backends import fork
from lowbit.backends.jobs import Scalars
from lowbit.backends.signals import signals_held_back
from lowbit.checkpoint import VERSION, VERSION_KEY, exporter
from lowbit.checkpoint.importer import read_checkpoint
from lowbit.engine.checks import check_bits, check_parameter
from lowbit.engine.engine import Engine
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.plan import NORM, TOTALS
from lowbit.engine.rule import Rule
from lowbit.engine.scalars import Number, hyperparameters_of
from lowbit.engine.uncompiled import uncompiled
from lowbit.formats import SCHEMES, register
from lowbit.formats.base import Per, Slot
from lowbit.frameworks import accelerate, grad_scaler, lightning, zero
from lowbit.gradients.mode import check_no_rival, mode_of, modes
from lowbit.gradients.option import follow_option
from lowbit.optim.hyperparameters import check_range
from lowbit.optim.released_scalars import released_scalars, renamed, wants_released_scalars
from lowbit.sharding.fsdp1 import check_not_fsdp1
from lowbit.state import master, options
from lowbit.state.dense import dense_state
from lowbit.state.keys import BOOKKEEPING
from lowbit.state.optimizer_view import Group, OptimizerView
from lowbit.state.options import Precision
from lowbit.state.parameter_state import ParameterState
from lowbit.state.translation import Translation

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

    A subclass gives `slots` and `rule`, and perhaps `scalars` and `check`.

    It needs nothing but `defaults`, `param_groups` and `state`, and looks at each tensor
    afresh at every step, so frameworks may copy it, swap its parameters or write its state.

    The members that the manual does not name are for the package's own optimizers to override,
    and for its lower layers to call, which know this class only as an `Algorithm`.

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

    takes_sparse_gradients: ClassVar[bool] = False
    can_be_factored: ClassVar[bool] = False
    #: Do its groups hold values that each step changes, such as a count of steps?
    keeps_state_in_groups: ClassVar[bool] = False
    translation: ClassVar[Translation | None] = None
    #: The algorithm's name among bitsandbytes' optimizers, if it can resume their runs.
    name_in_bitsandbytes: ClassVar[str | None] = None

    defaults = accelerate.GuardedDefaults()
    _step_supports_amp_scaling = grad_scaler.AgreesToUnscale()
    _is_users_subclass = False
    _own_defaults: tuple[str, ...] = ()  # the keys of `defaults`, before a wrapper adds its own
    stands_for: tuple[str, ...] = ()  # under `patch`, the classes that `isinstance` takes it for

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Add the options to the docstring, since `help` shows them only as `**options`."""
        super().__init_subclass__(**arguments)
        cls._is_users_subclass = wants_released_scalars(cls, Optimizer)
        if cls.__doc__:
            listed = str(inspect.getdoc(options.Options)).replace("Attributes:", "Options:")
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{listed}"

    def __init__(self, params: ParamsT, hyperparameters: Group, chosen: Mapping[str, Any]) -> None:
        for key in chosen.keys() - {*options.DEFAULTS, *_HINTS, "maximize"}:
            hint = f"; did you mean {meant!r}?" if (meant := options.intended_option(key)) else ""
            raise TypeError(f"{type(self).__name__} got an unexpected argument {key!r}{hint}")
        _check_slots(self.slots)
        defaults = {"maximize": False, **hyperparameters, **options.DEFAULTS, **chosen}
        defaults["scheme"] = options.scheme_name(defaults["scheme"])
        self.check_whole_group(dict(defaults))
        self._own_defaults = tuple(defaults)
        self.step_engine = Engine()
        super().__init__(params, defaults)
        self.state = defaultdict(ParameterState)
        follow_option(self.step_engine, self.current_view)

    def rule(self, group: Group) -> Rule:
        """The group's rule. It is asked for at every step."""
        raise NotImplementedError

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        """The numbers that the rule reads, at step number `step`, which starts at 1.

        They are the group's own, "beta1" and so on from its "betas", and "step". Override this to
        add what a rule cannot work out. A rule reads one as `state.hyper.name` or `scalar(name)`.
        """
        found = hyperparameters_of(group, step)
        return found | released_scalars(found) if self._is_users_subclass else found

    def scalars_for_rule(self, group: Group, step: int) -> Scalars:
        scalars = self.scalars(group, step)
        return renamed(scalars) if self._is_users_subclass else scalars

    def check(self, group: Group) -> None:
        """Raise ValueError for a bad value of anything but `lr` and lowbit's own options."""

    @property
    def identifying_keys(self) -> tuple[str, ...]:
        """Group keys that any checkpoint of this algorithm has, and that of another lacks some."""
        common = (*options.DEFAULTS, *_HINTS, *_UNSUPPORTED, "maximize")
        return tuple(key for key in self._own_defaults or self.defaults if key not in common)

    def settings_of_each(
        self, params: Sequence[torch.Tensor], groups: Sequence[Group]
    ) -> Sequence[Group]:
        """For each parameter its group, or a copy with the settings that it has for itself."""
        return groups

    def scalars_from_totals(self, group: Group, totals: Mapping[str, float]) -> Scalars:
        """For the update of a `TotalsRule`, the scalars that replace some of `scalars`."""
        raise NotImplementedError

    def needs_lr(self, group: Group) -> bool:
        return True

    def check_can_step(self) -> None:
        """Raise RuntimeError if the groups, as they are now, do not allow a step."""

    def check_wrapper(self, groups: Sequence[Group], limit: float | None) -> None:
        """Raise RuntimeError if a step of these groups cannot be right for the one who asks."""
        zero.check_step(self.current_view(), groups, limit)

    def advance_groups(self, totals: Mapping[str, float]) -> None:
        """With `keeps_state_in_groups`, write the step that has been taken into the groups."""

    def slots_for(self, group: Group) -> tuple[Slot, ...]:
        """The slots that the group's state may hold."""
        return self.slots

    def dense_state_has_step(self, group: Group) -> bool:
        """Does a checkpoint of the algorithm's fp32 form hold a "step"?"""
        return True

    def check_parameter_suits(self, param: torch.Tensor, group: Group) -> None:
        """Raise ValueError if the algorithm is not for such a tensor."""

    def check_whole_group(self, group: Group, resumed: bool = False) -> None:
        """Raise ValueError for a bad value of any hyperparameter or option."""
        options.keep_codebooks(group)
        options.check(group)
        if encoding := Precision.of(group).encoding:
            for slot in self.slots:
                encoding.format_for(slot)  # raises if the scheme cannot hold it
        # A schedule can overshoot zero, and what a run saved must load.
        if self.needs_lr(group):
            check_range("lr", group["lr"], signed=resumed)
        self.check(group)
        if group["bits"] == 2:
            check_bits(self.rule(group), 2)
        for key, reason in _UNSUPPORTED.items():
            if group.get(key):
                raise ValueError(f"{key}=True is not supported, only False: {reason}")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options.drop_unsaved(param_group, self.defaults)
            for key in param_group.keys() - self.defaults.keys():
                if meant := options.intended_option(key):
                    message = f"the group key {key!r} has no effect; did you mean {meant!r}?"
                    warnings.warn(message, stacklevel=2)
            if param_group.get(options.FACTORED) and not self.can_be_factored:
                message = (
                    "the group key 'factored' has no effect: only Adam and AdamW have it, so "
                    "leave it out"
                )
                warnings.warn(message, stacklevel=2)
            self.check_whole_group(self.defaults | param_group)
        super().add_param_group(param_group)
        options.make_plain(param_group, self.defaults)
        param_group[VERSION_KEY] = VERSION
        try:
            for param in param_group["params"]:
                check_not_fsdp1(param)
                self.check_parameter_suits(param, param_group)
            if mode := mode_of(self.step_engine):
                mode.attach(self.current_view(), takes_over=True)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise

    def complete_groups(self) -> None:
        """Groups can come in around `add_param_group`: appended by hand, or a wrapper's copies."""
        # torch adds "differentiable" to `defaults` whenever it loads.
        left_out = {*options.UNSAVED_OPTIONS, *({"differentiable"} - set(self._own_defaults))}
        expected = (self.defaults.keys() - left_out) | {VERSION_KEY}
        for group in self.param_groups:
            if not group.keys() >= expected:
                params = group["params"]
                if not isinstance(params, list):
                    group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
                defaults = {**self.defaults_for(group), VERSION_KEY: VERSION}
                group |= {k: x for k, x in defaults.items() if k not in left_out} | group

    def defaults_for(self, group: Group) -> Group:
        """The values of the keys that the group leaves out."""
        return self.defaults

    def current_view(self) -> OptimizerView:
        """What the lower layers get in place of the optimizer."""
        dense_params = self.step_engine.dense_params
        return OptimizerView(self, self.param_groups, self.state, self.defaults, dense_params)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @uncompiled  # the step is compiled already
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. If any parameter is unfit, raise before any weight has changed."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"step() cannot be captured in a CUDA graph: {_UNSUPPORTED['capturable']}"
            )
        mode = mode_of(self.step_engine) if closure else None
        with lightning.following(closure, mode, self) if mode else nullcontext(closure) as closure:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with torch.no_grad(), fork.serial_in_child():
                if self.defaults.get("fused"):
                    grad_scaler.step_unless_overflowed(self, self._step_with)
                else:
                    self._step_with(None)
        return loss

    def _step_with(self, factor: torch.Tensor | None) -> None:
        """The factor, if there is one, multiplies every gradient."""
        engine, view, mode = self.step_engine, self.current_view(), None
        if modes or view.defaults["gradients"]:
            check_no_rival(view, mode_of(engine))  # first, or the option would take over again
            mode = follow_option(engine, self.current_view)
        with signals_held_back() if self.keeps_state_in_groups else nullcontext():
            if mode:
                zero.check_gradient_mode(mode.name)
                results = mode.step(engine, view, factor)
            else:
                todo = ParamsToStep.of(view, view.defaults["max_grad_norm"])
                results = engine.step(todo.scaled(factor))
            self.grad_norm = results.get(NORM, self.grad_norm)
            self.advance_groups(results.get(TOTALS, {}))

    def state_dict(self) -> dict[str, Any]:
        """Raises ValueError if other code has left something that could not be loaded again."""
        self.current_view().refuse_inside_dense_state("saving")
        # As a hook, this runs after the user's own.
        with self.register_state_dict_pre_hook(
            lambda _: exporter.make_fit_to_save(self.current_view())
        ):
            return super().state_dict()

    def dense_state_dict(self) -> dict[str, Any]:
        """A copy of the state in full precision, under torch's keys. `torch.optim` loads it."""
        saved_groups = self.state_dict()["param_groups"]
        return exporter.dense_state_dict(self.current_view(), saved_groups)

    def dense_state(self, *params: torch.Tensor) -> AbstractContextManager[None]:
        """Inside this `with` block, the parameters' state is as torch.optim keeps it.

        `state[param]` then holds "step", and fp32 tensors under torch's keys. Code written for
        torch may read, slice or replace them, and may swap or resize parameters. They are
        quantized again at the end of the block. With no argument, it is for every parameter.

        Raises:
            ValueError: at the end, if some state does not fit its parameter. Then, and after
                an error in the block, the old state is back, unless parameters have been
                swapped or resized.

        Examples:
            >>> import lowbit
            >>> weight = torch.nn.Parameter(torch.zeros(64, 128))
            >>> optimizer, weight.grad = lowbit.AdamW([weight]), torch.ones(64, 128)
            >>> optimizer.step()
            >>> with optimizer.dense_state(weight):
            ...     print(optimizer.state[weight]["exp_avg"][:32].zero_().shape)
            torch.Size([32, 128])
        """
        return dense_state(self.current_view, params)

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter in at least fp32, with the precision that `master_bits` adds."""
        member = master.member_for(view := self.current_view(), param)
        check_parameter(param)
        return master.read(view, member)

    def set_master_weight(self, param: torch.Tensor, values: torch.Tensor) -> None:
        """Set the parameter to the values, keeping as much of them as `master_bits` allows.

        Call it after `load_state_dict`, which replaces the residuals along with all other state.
        """
        member = master.member_for(view := self.current_view(), param)
        check_parameter(param)
        master.write(view, member, values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state dict, with its format, or another's, converted to the live format.

        That may be from `torch.optim`, bitsandbytes or torchao.

        Raises:
            ValueError: if any of it does not fit. The optimizer is then unchanged.
        """
        if not isinstance(state_dict, dict):
            raise ValueError(f"a state dict is a dict, not a {type(state_dict).__name__}")
        self.current_view().refuse_inside_dense_state("loading")
        self.complete_groups()
        state: dict[Any, Any] = {}

        # torch would cast codes and scales to the parameter's dtype. So the state goes around
        # it: taken out after the user's pre-hooks, and put in before the user's post-hooks.
        def take_out(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = read_checkpoint(self.current_view(), saved)
            state.update(loaded)
            until_loaded.enter_context(signals_held_back())  # torch first empties the state
            return {"state": {}, "param_groups": groups}

        with (
            ExitStack() as until_loaded,
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)
        self.step_engine.note_loaded_state(self.current_view())

    def __getstate__(self) -> dict[str, Any]:
        view = self.current_view()
        view.refuse_inside_dense_state("copying or pickling")
        params = view.params()
        for group in self.param_groups:
            options.keep_codebooks(group)
        # A deep copy of a parameter loses its attributes, and with them its pin.
        pinned = list(filter(options.is_pinned, params))
        codebook = SCHEMES[self.defaults["scheme"]].codebook  # perhaps no group holds it
        ours = {"pinned": pinned, "codebook": codebook, "_own_defaults": self._own_defaults}
        return super().__getstate__() | ours | {"stands_for": self.stands_for}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for param in state.pop("pinned", ()):
            options.pin(param)
        if codebook := state.pop("codebook", None):
            register(codebook)
        super().__setstate__(state)
        self.defaults.setdefault("gradients", None)  # a pickle from 0.1 lacks it
        for group in self.param_groups:
            options.keep_codebooks(group)
        if isinstance(self.state, defaultdict):
            self.state.default_factory = ParameterState
        for key, value in self.state.items():
            if isinstance(key, torch.Tensor) and type(value) in (dict, OrderedDict):
                self.state[key] = ParameterState(value)
        if "step_engine" not in vars(self):  # torch's `load_state_dict` comes through here too
            self.step_engine = Engine()
            self.step_engine.note_unpickled_state(self.current_view())


def named_arguments(variables: Mapping[str, Any]) -> Group:
    """A constructor's hyperparameters, from its `locals()` before it has added to those."""
    others = ("self", "params", "options")
    return {k: x for k, x in variables.items() if k not in others and not k.startswith("_")}


def _check_slots(slots: tuple[Slot, ...]) -> None:
    names = [slot.name for slot in slots]
    for slot in slots:
        if not slot.name.isidentifier() or slot.name in _RESERVED or names.count(slot.name) > 1:
            raise ValueError(
                f"slots need distinct identifiers, other than {_RESERVED}, not {slot.name!r}"
            )
        if slot.squared and (slot.signed or slot.over):
            raise ValueError(f"{slot.name!r} is squared, so it needs signed=False and no `over`")
        if slot.per is not Per.ELEMENT and (slot.squared or slot.over):
            raise ValueError(f"{slot.name!r} is never quantized: leave out `squared` and `over`")
        if (slot.over or slot.slow) and slot.over not in [s.name for s in slots if s.squared]:
            raise ValueError(f"{slot.name!r} must be over a squared slot, not {slot.over!r}")

"""The base class: all that an optimizer is, apart from its rule."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeAlias, overload

import torch
from torch._compile import _disable_dynamo  # the public one imports the whole compiler
from torch.optim.optimizer import ParamsT

from lowbit import options
from lowbit.backends.base import Job, Kernel, Scalars
from lowbit.checkpoint import VERSION, VERSION_KEY
from lowbit.checkpoint.entry import Entry, read_entry, refresh_shape
from lowbit.checkpoint.exporter import dense_state_dict
from lowbit.checkpoint.importer import read_checkpoint
from lowbit.formats import SCHEMES, register
from lowbit.formats.base import Slot
from lowbit.noise import key_for
from lowbit.optim.plan import Plan, kernel_tensors, planner_for, usable_gradient
from lowbit.options import Options, Precision
from lowbit.recode import recode
from lowbit.step import Rule
from lowbit.storage import EPS, Storage

Group: TypeAlias = dict[str, Any]

_UNSUPPORTED = {
    "capturable": "a replay would repeat one step's bias correction and rounding noise. "
    "Capture forward and backward, and call step() outside the graph",
    "differentiable": "rounding has no gradient",
}


class _Batch(NamedTuple):
    """One kernel's share of a step, checked and ready to run."""

    jobs: list[Job]
    counters: list[torch.Tensor]
    new_state: dict[torch.Tensor, dict[str, Any]]


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a `Rule` on low-bit state.

    It keeps nothing but `defaults`, `param_groups` and `state`, and looks at each tensor
    afresh at every step, so frameworks may copy it, swap its parameters or write its state.
    """

    #: Every slot that the algorithm can have, in the order of its rules' slots.
    _slots: ClassVar[tuple[Slot, ...]]
    #: Group keys that any checkpoint of this algorithm has, and that of another has not all of.
    _signature_keys: ClassVar[tuple[str, ...]]
    _torch_counts_steps: ClassVar[bool] = True
    _takes_sparse_gradients: ClassVar[bool] = False

    def __init__(self, params: ParamsT, hyperparameters: Group, chosen: Options) -> None:
        for key in chosen.keys() - options.DEFAULTS.keys():
            hint = f"; did you mean {meant!r}?" if (meant := options.intended_option(key)) else ""
            raise TypeError(f"{type(self).__name__} got an unexpected argument {key!r}{hint}")
        defaults = {**hyperparameters, **options.DEFAULTS, **chosen}
        defaults["scheme"] = options.scheme_name(defaults["scheme"])
        self._check_group(dict(defaults))
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _scalars(self, group: Group, step: int, fresh: bool) -> Scalars:
        """The rule's scalars for step number `step`. `fresh`: a slot has only just started."""
        raise NotImplementedError

    def _check_hyperparameters(self, group: Group) -> None:
        """Raise ValueError for a bad value of anything but `lr` and our own options."""
        raise NotImplementedError

    def _check_group(self, group: Group, resumed: bool = False) -> None:
        options.keep_codebooks(group)
        options.check(group)
        if encoding := Precision.of(group).encoding:
            for slot in self._slots:
                encoding.format_for(slot)  # raises if the scheme cannot hold it
        # A schedule can overshoot zero, and what a run saved must load.
        check_range("lr", group["lr"], signed=resumed)
        self._check_hyperparameters(group)
        for key, reason in _UNSUPPORTED.items():
            if group.get(key):
                raise ValueError(f"{key}=True is not supported, only False: {reason}")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._drop_backend(param_group)
            for key in param_group.keys() - self.defaults.keys():
                if meant := options.intended_option(key):
                    message = f"the group key {key!r} has no effect; did you mean {meant!r}?"
                    warnings.warn(message, stacklevel=2)
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self._make_plain(param_group)
        param_group[VERSION_KEY] = VERSION

    def _make_plain(self, group: Group) -> None:
        """Make a group fit to save, whatever has been written into it."""
        self._drop_backend(group)
        options.keep_codebooks(group)

    def _drop_backend(self, group: Group) -> None:
        """torch and wrappers copy every default into groups, but this one must not be saved."""
        if group.pop("backend", self.defaults["backend"]) != self.defaults["backend"]:
            raise ValueError("backend is an option of the whole optimizer, not of a group")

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
        with torch.no_grad():
            waiting = list(self._numbered())
            while waiting:
                batches, waiting = self._prepare(waiting)
                for kernel, batch in batches.items():
                    kernel.run(batch.jobs)
                    torch._foreach_add_(batch.counters, 1)
                    self.state.update(batch.new_state)
        return loss

    def _numbered(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Each parameter, after its number among all parameters and its group's number."""
        pairs = ((i, p) for i, group in enumerate(self.param_groups) for p in group["params"])
        return ((number, i, param) for number, (i, param) in enumerate(pairs))

    def _prepare(
        self, params: list[tuple[int, int, torch.Tensor]]
    ) -> tuple[dict[Kernel, _Batch], list[tuple[int, int, torch.Tensor]]]:
        """Batch the parameters by kernel. One listed twice steps twice, as in torch: later."""
        backend = self.defaults["backend"]
        for group in self.param_groups:
            self._make_plain(group)
        planners = [planner_for(self._rule(g), Precision.of(g), backend) for g in self.param_groups]
        scalars: dict[tuple[int, int, bool], Scalars] = {}
        batches: dict[Kernel, _Batch] = {}
        seen, repeated = set(), []
        for number, i, param in params:
            if (grad := param.grad) is None:
                continue
            if id(param) in seen:
                repeated.append((number, i, param))
                continue
            seen.add(id(param))
            group = self.param_groups[i]
            try:
                grad = usable_gradient(param, grad, self._takes_sparse_gradients)
                plan = planners[i].plan_for(param, grad)
            except ValueError as error:
                raise RuntimeError(f"cannot step {self._describe(number)}: {error}") from None
            if (batch := batches.get(plan.kernel)) is None:
                batch = batches[plan.kernel] = _Batch([], [], {})

            state, fresh = self.state.get(param, {}), False
            slots = plan.slot_tensors(state)
            if slots is None or "number" not in state or not _is_counter(state.get("step")):
                state, fresh = self._state_for(plan, param, number, group)
                slots = [state[spec.key] for spec in plan.specs]
                if fresh:  # slots must not look started unless the step really happens
                    self.state.setdefault(param, {})  # its place in the order
                    batch.new_state[param] = state
                else:  # at once, so that only one parameter is held in two formats
                    self.state[param] = state
            step = state["step"].item() + 1
            if (i, step, fresh) not in scalars:
                scalars[i, step, fresh] = self._scalars(group, step, fresh)
            tensors = kernel_tensors(plan, param, grad, *slots)
            key = key_for(group["seed"], state["number"], step)
            batch.jobs.append(Job(tensors, plan.layout, scalars[i, step, fresh], key))
            batch.counters.append(state["step"])
        return batches, repeated

    def _state_for(
        self, plan: Plan, param: torch.Tensor, number: int, group: Group
    ) -> tuple[dict[str, Any], bool]:
        """State that fits the plan, made from what there is, and whether a slot is new in it."""
        entry = Entry(replace(plan.storage, slots=()), {}, 0, number)
        if self.state.get(param):
            refresh_shape(self.state[param], param)
            entry = self._read(self.state[param], param, number, group)
            target = replace(plan.storage, slots=entry.storage.slots)
            entry = self._converted(entry, target, param, group)
        old = entry.storage.slots
        slots = tuple(slot for slot in self._slots if slot in old or slot in plan.storage.slots)
        added = replace(plan.storage, slots=tuple(slot for slot in slots if slot not in old))
        tensors = {**entry.tensors, **added.zeros(param.shape, param.device)}
        entry = entry._replace(storage=replace(plan.storage, slots=slots), tensors=tensors)
        return entry.to_state(param), bool(added.slots)

    def _read(self, state: Any, param: torch.Tensor, number: int, group: Group) -> Entry:
        needed = self._rule(group).slots
        try:
            return read_entry(state, param, number, self._slots, needed, self._torch_counts_steps)
        except ValueError as error:
            raise ValueError(f"bad state for {self._describe(number)}: {error}") from None

    def _converted(self, entry: Entry, target: Storage, param: torch.Tensor, group: Group) -> Entry:
        """A copy of the entry in another storage, on the parameter's device."""
        eps = self._scalars(group, entry.step + 1, False).get(EPS, 0.0)
        where = (param.shape, param.device, self.defaults["backend"])
        tensors = recode(entry.tensors, entry.storage, target, *where, eps)
        return entry._replace(storage=target, tensors=tensors)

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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state dict, with its format, or torch's, converted to the live format.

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


def _is_counter(step: Any) -> bool:
    return type(step) is torch.Tensor and step.dtype is torch.int64 and step.is_cpu


def check_range(name: str, value: Any, below: float = math.inf, signed: bool = False) -> None:
    """A hyperparameter is one number, as such or in a tensor."""
    one = value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")
    if not one or not (abs(float(value)) < below and (signed or float(value) >= 0)):
        limits = "" if signed else " of at least 0"
        limits += f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number{limits}, not {value!r}")


def warn_of_long_memory(group: Group, name: str, decay: float | torch.Tensor) -> None:
    """Each step adds a fortieth of a 4-bit momentum's variance, which its decay must remove."""
    if group["bits"] == 4 and decay > 0.97:
        warnings.warn(
            f"with {name}={float(decay):g}, a 4-bit momentum is mostly rounding noise; use bits=8",
            stacklevel=3,
        )


def number_of(value: float | torch.Tensor) -> float | torch.Tensor:
    """A hyperparameter as a float, unless reading it would mean waiting for a device."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu else value.detach()
    return float(value)

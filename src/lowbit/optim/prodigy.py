"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101)."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule, State, TotalsRule, ema, ema_of_squares, with_decay
from lowbit.engine.scalars import Number
from lowbit.formats.base import FineSlot, Slot
from lowbit.formats.floats import SIGN
from lowbit.ir.expr import Expr, element_index, fma, where, wrap
from lowbit.optim.adam import MOMENTS, check_moments, later_steps
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_non_negative, check_positive, check_range
from lowbit.sharding import dtensors
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS
from lowbit.state.translation import Subject, Translation

#: As in the reference, the first group's values of these hold for all groups.
_SHARED = ("betas", "beta3", "use_bias_correction", "d_coef", "growth_rate", "decouple")
_MOMENTUM, _SQUARES = MOMENTS
_SUM = Slot("s", over=_SQUARES.name, slow=True)
# A sum of the steps would be more exact, but would miss what other code does to the weights. A
# step that a clamp or a norm limit has undone would count as progress, and d would run away.
_START = FineSlot("p0", accumulates=False)
SLOTS = (_MOMENTUM, _SUM, _START, _SQUARES)


@dataclass(frozen=True)
class ProdigyRule(TotalsRule):
    has_momentum: bool
    decoupled: bool
    slice_p: int

    @property
    def slots(self) -> tuple[Slot, ...]:
        return SLOTS if self.has_momentum else SLOTS[1:]

    def totals(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        h, grad = state.hyper, self._in_slice(self._with_decay(grad, weight))
        offset = _start(weight, state) - weight
        progress = where(grad.equals(0.0), 0.0, grad * offset)  # a mask's offset is NaN
        return {
            "numerator": h.is_active * h.d / h.d0 * h.step_size * progress,
            "denominator": h.is_active * abs(_new_sum(grad, state)),
        }

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h, grad = state.hyper, self._with_decay(grad, weight)
        state[_SUM.name] = _new_sum(self._in_slice(grad), state)
        v = state[_SQUARES.name] = ema_of_squares(state[_SQUARES.name], h.d * grad, h.beta2)
        if self.has_momentum:
            m = state[_MOMENTUM.name] = ema(state[_MOMENTUM.name], h.d * grad, h.beta1)
        else:
            m = h.is_active * h.new_d * grad
        direction = m / (v.sqrt() + state.eps)
        if self.decoupled:
            direction = with_decay(direction, weight)
        state[_START.name] = _start(weight, state)
        return weight - h.moves * h.step_size * direction

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        h = state.hyper
        return weight - h.moves * h.step_size * h.later_steps * lost[_MOMENTUM.name]

    def _with_decay(self, grad: Expr, weight: Expr) -> Expr:
        return grad if self.decoupled else with_decay(grad, weight)

    def _in_slice(self, x: Expr) -> Expr:
        """Zero but for every `slice_p`th element."""
        if self.slice_p == 1:
            return x
        # Times the inverse of an odd number modulo 2**32, its multiples become the smallest ints.
        index, even = element_index(), self.slice_p & -self.slice_p
        odd = self.slice_p // even
        is_multiple = (index * pow(odd, -1, 2**32)) ^ SIGN <= wrap((2**32 - 1) // odd ^ SIGN)
        return where(is_multiple & (index & (even - 1)).equals(0), x, 0.0)


def _start(weight: Expr, state: State) -> Expr:
    return where(state.is_new, weight, state[_START.name])


def _new_sum(grad: Expr, state: State) -> Expr:
    h = state.hyper
    gain = h.is_active * h.d / h.d0 * where(h.safeguard_warmup > 0, h.d, h.step_size)
    return fma(gain, grad, h.beta3 * state[_SUM.name])


class ProdigyTranslation(Translation):
    """The reference flattens and slices `s` and `p0`, and keeps a `p0` of zeros as one 0."""

    def from_saved(self, state: Mapping[Any, Any], subject: Subject) -> Mapping[Any, Any]:
        shape, every, found = subject.param.shape, subject.group["slice_p"], dict(state)
        sliced = (len(range(0, shape.numel(), every)),)
        for name in (_SUM.name, _START.name):
            saved = state.get(name)
            if isinstance(saved, Tensor) and not dtensors.is_dtensor(saved):
                is_zeros = name == _START.name and not saved.dim() and not saved.any()
                if is_zeros or saved.shape == sliced:
                    found[name] = _spread(saved, shape, every)
        return found

    def to_saved(self, state: dict[Any, Any], subject: Subject) -> dict[Any, Any]:
        """A DTensor cannot be flattened where it lies, so it keeps its shape."""
        if dtensors.is_dtensor(subject.param):
            return state
        every = subject.group["slice_p"]
        return state | {x.name: state[x.name].flatten()[::every].clone() for x in (_SUM, _START)}


def _spread(values: Tensor, shape: torch.Size, every: int) -> Tensor:
    whole = values.new_zeros(shape)
    whole.view(-1)[::every] = values
    return whole


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy` with low-bit state: Adam, with a step size of lr * d.

    `d` estimates how far the weights are from a solution, from two sums over all parameters.
    Each step reads those two numbers back from the device, and leaves `d` in every group as a
    float. All groups need the same `lr`, or 0. It takes `lowbit.options.Options` too.

    `slice_p` chooses the elements that count towards `d`, but saves no memory here.
    """

    slots = SLOTS
    translation = ProdigyTranslation()
    keeps_state_in_groups = True
    identifying_keys = (
        *("lr", "eps", "weight_decay", "safeguard_warmup", "d0", *_SHARED),
        *("d", "d_max", "d_numerator", "k"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = named_arguments(locals())
        if fsdp_in_use:
            message = (
                "fsdp_in_use has no effect: the sums are over all shards of any DTensor. Leave it "
                "out"
            )
            warnings.warn(message, stacklevel=2)
        progress = {"d": d0, "d_max": d0, "d_hat": d0, "d_numerator": 0.0, "d_denom": 0.0, "k": 0}
        super().__init__(params, hyperparameters | progress, options)

    @property
    def d0(self) -> float:
        """The reference has this attribute."""
        return float(self.defaults["d0"])

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and self.param_groups:
            first = self.param_groups[0]
            for key in (x for x in _SHARED if param_group.get(x, first[x]) != first[x]):
                message = (
                    f"Prodigy takes {key!r} from its first group, so this one has no effect; set "
                    "it on the optimizer"
                )
                warnings.warn(message, stacklevel=2)
        super().add_param_group(param_group)

    def check(self, group: Group) -> None:
        check_moments(group)
        check_positive(group, "eps", "d0", "d", "d_max")
        check_non_negative(group, "d_coef", "k")
        check_range("beta3", group["beta3"] or 0, below=1)
        if group["growth_rate"] != math.inf:
            check_positive(group, "growth_rate")
        if type(group["slice_p"]) is not int or not 0 < group["slice_p"] < 2**31:
            raise ValueError(f"slice_p must be an int of at least 1, not {group['slice_p']!r}")

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        if group["slice_p"] > 1 and (dtensors.is_dtensor(param) or param.is_complex()):
            raise ValueError(
                "slice_p is only for real parameters that are not sharded. It saves no memory "
                "here, so leave it at 1"
            )

    def check_can_step(self) -> None:
        if len(rates := {float(group["lr"]) for group in self.param_groups} - {0.0}) > 1:
            raise RuntimeError(
                f"Prodigy has one step size, so each group's lr must be the same or 0, and they "
                f"are {sorted(rates)}; use one optimizer for each"
            )

    def rule(self, group: Group) -> Rule:
        """A group that is still being checked or loaded stands for itself."""
        groups = getattr(self, "param_groups", [])
        first = groups[0] if any(group is x for x in groups) else group
        return ProdigyRule(bool(first["betas"][0] > 0), bool(first["decouple"]), group["slice_p"])

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        """A group at lr 0 is not active, and keeps its state as it is."""
        first, is_active = self.param_groups[0], float(group["lr"]) > 0
        now = {
            "betas": (*first["betas"], _beta3(first)) if is_active else (1.0, 1.0, 1.0),
            "d": first["d"],
            "new_d": first["d"],
            "step_size": self._step_size(),
            "later_steps": later_steps(group, float(first["betas"][0])),
            "is_active": is_active,
            "moves": True,
            "safeguard_warmup": bool(group["safeguard_warmup"]),
            EPS: float(group["d"]) * float(group["eps"]),
        }
        return super().scalars(group | now, step)

    def scalars_from_totals(self, group: Group, totals: Mapping[str, float]) -> Scalars:
        """Until there has been a gradient at an lr above 0, no weight moves."""
        if not totals["denominator"]:
            return {"moves": 0.0}
        d = self._after_step(totals)["d"]
        return {"new_d": d, EPS: d * float(group["eps"])}

    def advance_groups(self, totals: Mapping[str, float]) -> None:
        if totals.get("denominator"):
            progress = self._after_step(totals)
            for group in self.param_groups:
                group.update(progress, k=group["k"] + 1)

    def _step_size(self) -> float:
        first, lr = self.param_groups[0], max(float(group["lr"]) for group in self.param_groups)
        if first["use_bias_correction"]:
            (beta1, beta2), step = map(float, first["betas"]), first["k"] + 1
            lr *= (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        return float(first["d"]) * lr

    def _after_step(self, totals: Mapping[str, float]) -> dict[str, float]:
        first, denominator = self.param_groups[0], totals["denominator"]
        numerator = _beta3(first) * float(first["d_numerator"]) + totals["numerator"]
        d, estimate = float(first["d"]), first["d_coef"] * numerator / denominator
        if d == self.param_groups[-1]["d0"]:  # its first rise is not held to the growth rate
            d = max(d, estimate)
        d_max = max(float(first["d_max"]), estimate)
        return {
            "d": min(d_max, d * first["growth_rate"]),
            "d_max": d_max,
            "d_hat": estimate,
            "d_numerator": numerator,
            "d_denom": denominator,
        }


def _beta3(group: Group) -> float:
    return math.sqrt(group["betas"][1]) if group["beta3"] is None else float(group["beta3"])

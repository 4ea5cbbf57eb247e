"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101). `prodigy_rule` has its kernel."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule
from lowbit.optim.base import Optimizer
from lowbit.optim.hyperparameters import check_positive, check_range, check_sizes
from lowbit.optim.moments import check_moments, later_steps
from lowbit.optim.prodigy_rule import SLOTS, ProdigyRule, ProdigyTranslation
from lowbit.sharding.dtensors import is_dtensor
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: As in the reference, the first group's values of these hold for all groups.
_SHARED = ("betas", "beta3", "use_bias_correction", "d_coef", "growth_rate", "decouple")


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
        if fsdp_in_use:
            message = (
                "fsdp_in_use has no effect: the sums are over all shards of any DTensor. Leave it "
                "out"
            )
            warnings.warn(message, stacklevel=2)
        hyperparameters = {
            "lr": lr,
            "betas": betas,
            "beta3": beta3,
            "eps": eps,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "d0": d0,
            "d_coef": d_coef,
            "growth_rate": growth_rate,
            "fsdp_in_use": fsdp_in_use,
            "slice_p": slice_p,
        }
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
        check_sizes(group, "d_coef", "k")
        check_range("beta3", group["beta3"] or 0, below=1)
        if group["growth_rate"] != math.inf:
            check_positive(group, "growth_rate")
        if type(group["slice_p"]) is not int or not 0 < group["slice_p"] < 2**31:
            raise ValueError(f"slice_p must be an int of at least 1, not {group['slice_p']!r}")

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        if group["slice_p"] > 1 and (is_dtensor(param) or param.is_complex()):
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

    def scalars(self, group: Group, step: int) -> Scalars:
        """A group at lr 0 keeps its state as it is."""
        first, is_active = self.param_groups[0], float(float(group["lr"]) > 0)
        betas = map(float, (*first["betas"], _beta3(first)))
        beta1, beta2, beta3 = (beta if is_active else 1.0 for beta in betas)
        d, step_size = float(first["d"]), self._step_size()
        gain = is_active * d / group["d0"]
        return {
            "d": d,
            "new d": d,
            "beta1": beta1,
            "beta2": beta2,
            "beta3": beta3,
            "1 - beta1": 1 - beta1,
            "1 - beta2": 1 - beta2,
            "weight_decay": float(group["weight_decay"]),
            "step size": step_size,
            "later_steps": later_steps(group, float(first["betas"][0])),
            "is active": is_active,
            "gain of numerator": gain * step_size,
            "gain of s": gain * (d if group["safeguard_warmup"] else step_size),
            EPS: float(group["d"]) * float(group["eps"]),
        }

    def scalars_from_totals(self, group: Group, totals: Mapping[str, float]) -> Scalars:
        """Until there has been a gradient at an lr above 0, no weight moves."""
        if not totals["denominator"]:
            return {"step size": 0.0}
        d = self._after_step(totals)["d"]
        return {"new d": d, EPS: d * float(group["eps"])}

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

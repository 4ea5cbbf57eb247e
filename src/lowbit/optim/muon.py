"""Muon (Jordan et al., 2024), with AdamW for the groups that are not its matrices."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import MatrixRule, Rule, State, lerp
from lowbit.engine.scalars import Number
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma
from lowbit.optim import muon_groups
from lowbit.optim.adam import MOMENTS, AdamRule, check_moments, with_corrections
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import (
    check_count,
    check_non_negative,
    check_range,
    warn_of_long_memory,
)
from lowbit.optim.muon_groups import uses_muon
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options, choice

_NEWTON_SCHULZ = ("a", "b", "c")


@dataclass(frozen=True)
class MuonRule(MatrixRule):
    nesterov: bool
    match_adamw: bool

    slots = (Slot("momentum_buffer"),)
    matrix_dtype = torch.bfloat16

    def matrix(self, weight: Expr, grad: Expr, state: State) -> Expr:
        buffer = _update_momentum(grad, state)
        return lerp(grad, buffer, state.hyper.momentum) if self.nesterov else buffer

    def transform(self, matrix: Tensor, scalars: Scalars) -> Tensor:
        """Push every singular value s towards 1, by repeating s = a s + b s**3 + c s**5.

        In bf16, any other order of operations would differ from torch's by about 1%.
        """
        a, b, c = (float(scalars[name]) for name in _NEWTON_SCHULZ)
        tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.T if tall else matrix  # so that the Gram matrix is the smaller one
        x = x.div_(x.norm().clamp(min=float(scalars["eps"])))
        for _ in range(int(scalars["ns_steps"])):
            gram = torch.mm(x, x.T, out=x.new_empty(0))  # autocast leaves `out` forms alone
            gram = torch.addmm(gram, gram, gram, beta=b, alpha=c, out=x.new_empty(0))
            x = torch.addmm(x, gram, x, beta=a, out=x.new_empty(0))
        return (x.T if tall else x).contiguous()

    def scalars_for_shape(self, rows: int, columns: int, scalars: Scalars) -> Scalars:
        rows, columns = max(rows, 1), max(columns, 1)
        if self.match_adamw:
            return {"gain": 0.2 * max(rows, columns) ** 0.5}
        return {"gain": max(1, rows / columns) ** 0.5}

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        _update_momentum(grad, state)
        decayed = weight * (1 - h.lr * h.weight_decay)
        return fma(-h.lr * h.gain, self.transformed, decayed)


def _update_momentum(grad: Expr, state: State) -> Expr:
    state["momentum_buffer"] = lerp(state["momentum_buffer"], grad, 1 - state.hyper.momentum)
    return state["momentum_buffer"]


class Muon(Optimizer):
    """`torch.optim.Muon` with low-bit momentum, for matrices:

        b = momentum * b + (1 - momentum) * g
        o = (momentum * b + (1 - momentum) * g if nesterov else b), orthogonalised
        w = w - lr * (gain * o + weight_decay * w)

    The gain depends on the shape and on `adjust_lr_fn`. It takes `lowbit.options.Options` too.

    A group with `use_muon=False` runs AdamW. Its `lr`, `betas`, `eps` and `weight_decay` are its
    own, or else those in `adamw`, or else AdamW's defaults. With `adamw`, other groups' parameters
    that are no matrices get AdamW too. In a group that was given `use_muon=True`, a 3-D parameter
    is a stack of matrices. `lowbit.param_groups` makes such groups:

    Examples:
        >>> import lowbit
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = lowbit.Muon(lowbit.param_groups(model, adamw={"lr": 3e-4}), lr=0.02)
        >>> [(group["use_muon"], group["lr"]) for group in optimizer.param_groups]
        [(True, 0.02), (False, 0.0003)]
    """

    slots = (*MuonRule.slots, *MOMENTS)
    #: Did the last state dict have other groups, which a scheduler's state then has too?
    was_regrouped = False
    # Older pickles lack these.
    _adamw: Group | None = None
    _moved_rows: Mapping[int, list[bool]] = {}
    _overruled_beta1s: Mapping[int, Any] = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = named_arguments(locals())
        del hyperparameters["adamw"]
        self._adamw = None if adamw is None else muon_groups.checked_settings(adamw)
        super().__init__(params, hyperparameters, options)
        muon_groups.warn_of_doubtful_split(self.param_groups, self._adamw is not None)

    def add_param_group(self, param_group: Group) -> None:
        """With `adamw`, a group that has both kinds of parameters becomes two."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)
        parts = [param_group]
        if is_row := muon_groups.which_are_rows(param_group):
            parts = muon_groups.split_off_rows(param_group, is_row, self._adamw_defaults["lr"])
        elif self._adamw is not None:
            parts = muon_groups.split(param_group, self._adamw_defaults["lr"])
        count = len(self.param_groups)
        try:
            for group in parts:
                if not uses_muon(group):
                    muon_groups.warn_of_filled_in_defaults(group, self.defaults)
                    group |= self._adamw_defaults | group
                super().add_param_group(group)
        except Exception:
            del self.param_groups[count:]
            raise
        if is_row:
            self._moved_rows = {**self._moved_rows, len(self.param_groups) - 1: is_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = muon_groups.regrouped(state_dict, self.param_groups, self._moved_rows)
        super().load_state_dict(saved)
        self.was_regrouped = saved is not state_dict
        self._overruled_beta1s = muon_groups.overruled_beta1s(self.param_groups)

    @property
    def _adamw_defaults(self) -> Group:
        return muon_groups.ADAMW | (self._adamw or {})

    def defaults_for(self, group: Group) -> Group:
        return self.defaults if uses_muon(group) else self.defaults | self._adamw_defaults

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_adamw": self._adamw, "_moved_rows": self._moved_rows}

    def check_can_step(self) -> None:
        before, now = self._overruled_beta1s, muon_groups.overruled_beta1s(self.param_groups)
        self._overruled_beta1s = now
        if changed := [i for i, beta1 in now.items() if beta1 != before.get(i, beta1)]:
            warnings.warn(
                f"the new betas[0] of group {changed[0]} has no effect: since a scheduler began to "
                "cycle it, its beta1 is its 'momentum'. Set that, or delete its 'max_momentum'",
                stacklevel=2,
            )

    def check(self, group: Group) -> None:
        if not uses_muon(group):
            if group.get("amsgrad") or "betas" not in group:
                raise ValueError("a group with use_muon=False needs 'betas', and has no 'amsgrad'")
            return check_moments(group)
        check_non_negative(group, "weight_decay", "momentum", "eps")
        warn_of_long_memory(group, "momentum", group["momentum"])
        choice(group, "adjust_lr_fn", (None, "original", "match_rms_adamw"))
        if type(group["ns_steps"]) is not int or not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"ns_steps must be an int from 0 to 99, not {group['ns_steps']!r}")
        check_count(group, "ns_coefficients", 3)
        for value in group["ns_coefficients"]:
            check_range("each of ns_coefficients", value, signed=True)

    def rule(self, group: Group) -> Rule:
        if not uses_muon(group):
            return AdamRule()
        return MuonRule(bool(group["nesterov"]), group["adjust_lr_fn"] == "match_rms_adamw")

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        scalars = super().scalars(muon_groups.with_cycled_beta1(group), step)
        if not uses_muon(group):
            return with_corrections(scalars, group)
        return scalars | dict(zip(_NEWTON_SCHULZ, group["ns_coefficients"], strict=True))

    def slots_for(self, group: Group) -> tuple[Slot, ...]:
        return self.rule(group).slots

    def dense_state_has_step(self, group: Group) -> bool:
        return not uses_muon(group)

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        if uses_muon(group) and not muon_groups.suits_muon(param, group):
            raise ValueError(
                f"Muon is for real matrices, not a {param.dtype} of shape {tuple(param.shape)}; "
                "put that in a group with use_muon=False, as lowbit.param_groups(model) does, or "
                "give Muon adamw={}. A stack of matrices needs a group with use_muon=True"
            )

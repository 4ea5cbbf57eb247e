"""Schedule-free AdamW (Defazio et al., arXiv 2405.15682)."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.backends.signals import signals_held_back
from lowbit.engine.checks import check_parameter
from lowbit.engine.rule import Rule, State, ema_of_squares, with_decay
from lowbit.engine.scalars import Number
from lowbit.engine.sums import widest_float
from lowbit.formats.base import FineSlot, Slot, WeightCopySlot
from lowbit.ir.expr import Expr, fma, where
from lowbit.ir.layout import real_view
from lowbit.optim.adam import MOMENTS
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_betas, check_non_negative, check_range
from lowbit.state import live, master
from lowbit.state.entry import Entry
from lowbit.state.int8.tensor import is_int8
from lowbit.state.optimizer_view import Group, ListedParam, OptimizerView
from lowbit.state.options import Options, choice
from lowbit.state.storage import EPS
from lowbit.state.translation import Subject, Translation

_Z, _OFFSET, _SQUARES = WeightCopySlot("z"), FineSlot("z_offset"), MOMENTS[1]
_HALF = (torch.bfloat16, torch.float16)
_PIECE = 1 << 20  # elements to hold in float64 at a time


@dataclass(frozen=True)
class ScheduleFreeRule(Rule):
    keeps_offset: bool = False  # z - y, in place of z

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (_OFFSET if self.keeps_offset else _Z, _SQUARES)

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        return ScheduleFreeRule(is_quantized)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        v = state[_SQUARES.name] = ema_of_squares(state[_SQUARES.name], grad, h.beta2)
        move = h.lr * with_decay(h.root_bias * (grad / (v.sqrt() + state.eps)), weight)
        if self.keeps_offset:
            offset = state[_OFFSET.name]
            state[_OFFSET.name] = (1 - h.share) * fma(-h.beta1, move, offset)
        else:
            z = where(state.is_new, weight, state[_Z.name])
            offset, state[_Z.name] = where(z.equals(weight), 0.0, z - weight), z - move
        return weight - fma(-h.share, offset, (1 - h.beta1 * (1 - h.share)) * move)


class _OffsetTranslation(Translation):
    """In eval mode the weight is x, and z - x is (z - y) / beta1."""

    own, reference = (_OFFSET,), (_Z,)

    def to_reference(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        assert subject.weight is not None
        return {_Z.name: subject.weight + values[_OFFSET.name] / self._share(subject)}

    def to_own(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        assert subject.weight is not None
        offset = (values[_Z.name] - subject.weight).nan_to_num_(0.0, 0.0, 0.0)
        return {_OFFSET.name: offset * self._share(subject)}

    def _share(self, subject: Subject) -> float:
        return 1.0 if subject.group["train_mode"] else float(subject.group["betas"][0])


class AdamWScheduleFree(Optimizer):
    """`schedulefree.AdamWScheduleFree` with low-bit state. With u the direction of RMSprop:

        z = z - lr * (u + weight_decay * y)
        x = a running average of z
        y = beta1 * x + (1 - beta1) * z

    The weights hold y after `train()` and x after `eval()`. Call `train()` before stepping, and
    `eval()` before evaluating or saving the model. It takes `lowbit.options.Options` too.
    bf16 and fp16 weights need `master_bits=24`. `foreach` has no effect.
    """

    slots = (_Z, _OFFSET, _SQUARES)
    translation = _OffsetTranslation()
    keeps_state_in_groups = True
    identifying_keys = (
        *("lr", "betas", "eps", "weight_decay", "warmup_steps", "r", "weight_lr_power"),
        *("k", "train_mode", "weight_sum", "lr_max"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = named_arguments(locals())
        progress = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
        super().__init__(params, hyperparameters | progress | {"train_mode": False}, options)

    def train(self) -> None:
        """Put y into the weights, where gradients are taken."""
        self._switch(to_training=True)

    def eval(self) -> None:
        """Put the average x into the weights, which is the model to evaluate and to keep."""
        self._switch(to_training=False)

    def _switch(self, to_training: bool) -> None:
        if all(group["train_mode"] == to_training for group in self.param_groups):
            return
        view = self.current_view()
        view.refuse_inside_dense_state("train() or eval()")
        members = {x.param: x for x in view.members() if x.group["train_mode"] != to_training}
        entries = [(x, live.entry_for(view, x)) for x in members.values()]
        entries = [(member, entry) for member, entry in entries if entry.tensors]
        for member, _ in entries:
            check_parameter(member.param)
        with signals_held_back():
            for member, entry in entries:
                _move_weight(view, member, entry, to_training)
            for group in self.param_groups:
                group["train_mode"] = to_training

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and self.param_groups:
            param_group.setdefault("train_mode", self.defaults_for(param_group)["train_mode"])
        super().add_param_group(param_group)

    def defaults_for(self, group: Group) -> Group:
        """A new group joins the mode that the optimizer is in."""
        return self.defaults | {"train_mode": self.param_groups[0].get("train_mode", False)}

    def check(self, group: Group) -> None:
        check_betas(group, 2)
        if not group["betas"][0]:
            raise ValueError("betas[0] must be above 0, or the weights hold no average to evaluate")
        check_non_negative(group, "eps", "weight_decay", "warmup_steps", "k", "weight_sum")
        for key in ("r", "weight_lr_power", "lr_max"):
            check_range(key, group[key], signed=True)
        choice(group, "train_mode", (False, True))

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        if is_int8(param):
            raise ValueError(
                "AdamWScheduleFree cannot train 8-bit weights, which every train() and eval() "
                "would round again; use AdamW, or leave out quantize_weights"
            )
        # Until training begins, the model may yet be cast, or a checkpoint bring master_bits.
        if group["train_mode"] and param.dtype in _HALF and not group["master_bits"]:
            warnings.warn(
                f"AdamWScheduleFree keeps its average in the weights, and {param.dtype} ones are "
                "too coarse for it: their rounding errors add up, and the loss settles higher. "
                "Give the optimizer master_bits=24",
                stacklevel=1,
            )

    def check_can_step(self) -> None:
        """Distributed checkpoints start the state with a step at lr 0, in either mode."""
        for group in self.param_groups:
            if not group["train_mode"] and (group["lr"] or any(self.state.values())):
                raise RuntimeError(
                    "AdamWScheduleFree is in eval mode; call optimizer.train() before the forward "
                    "pass, and optimizer.eval() before evaluating or saving"
                )

    def rule(self, group: Group) -> Rule:
        return ScheduleFreeRule()

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        """They follow the group's own count of steps. `share` is this step's in the average."""
        progress, share = _after_step(group)
        root_bias = (1 - float(group["betas"][1]) ** progress["k"]) ** 0.5
        scheduled = {"lr": progress["scheduled_lr"], EPS: float(group["eps"]) * root_bias}
        return super().scalars(group | scheduled, step) | {"share": share, "root_bias": root_bias}

    def advance_groups(self, totals: Mapping[str, float]) -> None:
        for group in self.param_groups:
            if group["train_mode"]:
                group.update(_after_step(group)[0])

    def dense_state_has_step(self, group: Group) -> bool:
        return False


def _after_step(group: Group) -> tuple[dict[str, float], float]:
    """The group's values after the coming step, and that step's share in the average."""
    k, warmup = group["k"] + 1, group["warmup_steps"]
    lr = float(group["lr"]) * (k / warmup if k - 1 < warmup else 1.0)
    lr_max = max(lr, float(group["lr_max"]))
    weight = k ** group["r"] * lr_max ** group["weight_lr_power"]
    total = float(group["weight_sum"]) + weight
    progress = {"k": k, "scheduled_lr": lr, "lr_max": lr_max, "weight_sum": total}
    return progress, weight / total if total else 0.0


@torch.no_grad()
def _move_weight(view: OptimizerView, member: ListedParam, entry: Entry, to_training: bool) -> None:
    """Each result is rounded once, to nearest. So a second round trip changes nothing more."""
    param, beta1 = member.param, float(member.group["betas"][0])
    slots = live.decoded(view, entry, param).tensors
    weight = master.own_part(view, param, entry).contiguous()
    has_offset = _OFFSET.name in slots
    if has_offset:
        gain = (1 / beta1 - 1) * (1 if to_training else -1)
    else:
        gain = 1 - (beta1 if to_training else 1 / beta1)
    flat = (real_view(x).view(-1) for x in (weight, slots[(_OFFSET if has_offset else _Z).name]))
    for own, other in zip(*(x.split(_PIECE) for x in flat), strict=True):
        wide = own.to(widest_float(own.device))
        offset = other.to(wide) if has_offset else (other - wide).nan_to_num_(0.0, 0.0, 0.0)
        own.copy_(wide + gain * offset)
    master.write_own_part(view, param, entry, weight)

"""Adam and AdamW."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule
from lowbit.optim import factored as factoring
from lowbit.optim.adam_rule import WITH_AMSGRAD, AdamRule
from lowbit.optim.base import Optimizer
from lowbit.optim.moments import check_moments, moment_scalars
from lowbit.state.optimizer_view import Group
from lowbit.state.options import FACTORED, Options, choice

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer):
    """`torch.optim.Adam` with low-bit state. At step t, with g the gradient plus decay * w:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments and `lowbit.options.Options`. `foreach` has no effect, and `fused`
    only lets a GradScaler take fp16 gradients.

    With `factored=True`, a matrix's v is a row vector times a column vector, which halves the
    state. That changes the algorithm, and not only its storage: steps differ from Adam's.
    """

    slots = (*WITH_AMSGRAD, *factoring.SLOTS)
    translation = factoring.FactoredTranslation()
    can_be_factored = True
    name_in_bitsandbytes = "Adam"
    identifying_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        factored: bool = False,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        if factored is not False:  # a distributed checkpoint without the key must still load
            hyperparameters[FACTORED] = factored
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_moments(group)
        if FACTORED in group and choice(group, FACTORED, (False, True)):
            _refuse_amsgrad(group)

    def rule(self, group: Group) -> Rule:
        if group.get(FACTORED):
            _refuse_amsgrad(group)
            return factoring.FactoredRule(bool(group["decoupled_weight_decay"]))
        return AdamRule(bool(group["decoupled_weight_decay"]), bool(group["amsgrad"]))

    def scalars(self, group: Group, step: int) -> Scalars:
        scalars = moment_scalars(group, step)
        if group.get(FACTORED):
            scalars |= factoring.factored_scalars(group, step)
        return scalars


def _refuse_amsgrad(group: Group) -> None:
    if group["amsgrad"]:
        raise ValueError(
            "amsgrad needs a maximum for each element, which factored=True lacks; use only one of "
            "them"
        )


class AdamW(Adam):
    """`torch.optim.AdamW` with low-bit state: `Adam`, with the decay applied to the weight.

    It takes torch's arguments and `lowbit.options.Options`. `foreach` has no effect, and `fused`
    only lets a GradScaler take fp16 gradients.
    `factored=True` halves the state by keeping a matrix's second moment as a row vector times a
    column vector, which changes the algorithm.

    Examples:
        >>> import lowbit, torch
        >>> model = torch.nn.Linear(512, 512, bias=False)
        >>> optimizer = lowbit.AdamW(model.parameters(), lr=3e-4)
        >>> model(torch.randn(4, 512)).square().mean().backward()
        >>> optimizer.step()
        >>> tensors = filter(torch.is_tensor, optimizer.state[model.weight].values())
        >>> round(sum(tensor.nbytes for tensor in tensors) / model.weight.numel(), 2)
        2.05
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        factored: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            factored=factored,
            **options,
        )

    def check(self, group: Group) -> None:
        super().check(group)
        if not group["decoupled_weight_decay"] and group["weight_decay"] != 0:
            raise ValueError(
                "decoupled_weight_decay=False belongs to Adam, and this is AdamW; use "
                "lowbit.Adam, or leave it out"
            )
        group["decoupled_weight_decay"] = True  # with no decay, Adam's checkpoint is as good

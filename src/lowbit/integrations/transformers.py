"""Hugging Face's Trainer."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import torch

from lowbit import text, weights
from lowbit.engine.checks import check_suits_int8
from lowbit.frameworks.transformers import (
    check_arguments_suit_backward,
    mode_callback,
    unsuited_sharder,
)
from lowbit.frameworks.wrappers import unwrapped
from lowbit.groups import param_groups
from lowbit.optim.adam import AdamW
from lowbit.optim.base import Optimizer
from lowbit.optim.catalogue import BY_LOWER_CASE_NAME, OPTIMIZERS
from lowbit.optim.muon import Muon
from lowbit.optim.schedule_free import AdamWScheduleFree
from lowbit.optim.transformers_adafactor import Adafactor
from lowbit.state.int8.tensor import Int8Weight, is_int8
from lowbit.state.options import Precision, choice

__all__ = ["attach", "trainer_optimizer"]

#: The values of `args.optim` that we have: whether it is paged, the algorithm, and the width.
_OPTIM = re.compile(
    r"(paged_)?(adamw|ademamix|lion|sgd|adagrad|rmsprop)(?:_torch|_torch_fused|_bnb)?(?:_(\d+)bit)?"
)
#: How many of the betas in the arguments Trainer gives to each. It gives eps to all but Lion.
_BETAS = {
    "Adam": 2,
    "AdamW": 2,
    "LAMB": 2,
    "Lion": 2,
    "AdEMAMix": 3,
    "Prodigy": 2,
    "AdamWScheduleFree": 2,
}
_BETA3 = 0.9999
_AS_TRAINERS_ADAFACTOR = {"scale_parameter": False, "relative_step": False}

QUANTIZE_WEIGHTS = "quantize_weights"

_built: WeakSet[object] = WeakSet()


def attach(
    trainer: Any,
    algorithm: str | type[Optimizer] | None = None,
    *,
    quantize_weights: bool = False,
    quantize_experts: bool = False,
    **options: Any,
) -> None:
    """Make a Trainer, or any subclass such as TRL's, train with one of lowbit's optimizers.

    Call it after building the trainer, and before `train()`. The hyperparameters come from
    `trainer.args` as they are when training starts, but what cannot step in backward is refused
    at once. With `gradients="quantized"`, a finite `max_grad_norm` among the options replaces
    `args.max_grad_norm`.

    Args:
        trainer: it must not have an optimizer yet.
        algorithm: a class or its name. By default it follows `args.optim`, with the width that
            the name gives or else 8 bits, and `args.optim_args`. Muon gets `param_groups`.
        quantize_weights: call `lowbit.quantize_weights` on the trainer's model, and on TRL's
            `ref_model`. In `args.optim_args` it converts stacked experts too.
        quantize_experts: with `quantize_weights`, convert a mixture's stacked experts too.
        options: the optimizer's other arguments, such as `bits` or `gradients`. For Muon, also
            `experts` and `heads`.
    """
    from transformers import Trainer, TrainerCallback

    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a Trainer, not a {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError(
            "this trainer has an optimizer already; leave out `optimizers=`, or build it under "
            "lowbit.patch()"
        )

    # A mistake raises now, and not inside train().
    trial = _build(trainer, algorithm, {**options, "gradients": None}, [torch.empty(0, 0)])
    mode = {**_optim_args(trainer.args, algorithm), **options}.get("gradients")
    trial.check_whole_group(trial.defaults | {"gradients": mode})
    ignored = set(re.findall(r"(\w+)\s*=", trainer.args.optim_args or "")) - {QUANTIZE_WEIGHTS}
    if algorithm is not None and ignored:
        warnings.warn(
            "these optim_args have no effect, since they are for args.optim and attach names "
            f"another algorithm: {', '.join(sorted(ignored))}; give them to attach as keywords",
            stacklevel=2,
        )

    if mode == "backward":
        check_arguments_suit_backward(trainer.args)

    switches = {QUANTIZE_WEIGHTS: quantize_weights, "quantize_experts": quantize_experts}
    for name, value in switches.items():
        if type(value) is not bool:
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if _wants_int8_weights(trainer.args):
        quantize_weights = quantize_experts = True
    if quantize_experts and not quantize_weights:
        raise ValueError("quantize_experts=True has no effect without quantize_weights=True")
    if quantize_weights or any(map(is_int8, trainer.model.parameters())):
        _check_trainer_takes_int8(trainer, quantize_weights)
        check_takes_int8(trial)
    if quantize_weights:
        # A reference in floats would differ from the model before the first step.
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:
                weights.quantize_weights(model, experts=quantize_experts)

    def build(groups: Any) -> Optimizer:
        _built.add(optimizer := _build(trainer, algorithm, options, groups))
        return optimizer

    class LowbitCheck(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            if (found := unwrapped(trainer.optimizer)) not in _built:
                raise RuntimeError(
                    f"the trainer has built its own {type(found).__name__} in place of the "
                    "attached optimizer. Remove the optimizer from its DeepSpeed config, or if it "
                    "has a create_optimizer of its own, use lowbit.patch() and not attach"
                )
            if isinstance(found, Muon) and found.was_regrouped:
                _restore_base_lrs(trainer.lr_scheduler, found)

    trainer.optimizer_cls_and_kwargs = _Attached, {"build": build}
    present = {type(x).__name__ for x in trainer.callback_handler.callbacks}
    for callback in (LowbitCheck, mode_callback()):
        if callback.__name__ not in present:
            trainer.add_callback(callback)


def _restore_base_lrs(scheduler: Any, optimizer: Optimizer) -> None:
    """The scheduler has loaded those of the checkpoint's groups."""
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]


def _wants_int8_weights(args: Any) -> bool:
    """Do these TrainingArguments ask for them, in their `optim_args`?"""
    if QUANTIZE_WEIGHTS not in (args.optim_args or ""):
        return False
    settings = {QUANTIZE_WEIGHTS: False, **_settings_in(args.optim_args)}
    return bool(choice(settings, QUANTIZE_WEIGHTS, (False, True)))


def _check_trainer_takes_int8(trainer: Any, is_converting: bool) -> None:
    if name := unsuited_sharder(trainer):
        raise ValueError(
            f"{name} cannot shard 8-bit weights; use DDP or FSDP2, or leave them in floats"
        )
    if is_converting and trainer.model_init is not None:
        raise ValueError(
            "model_init builds a new model when training starts; call lowbit.quantize_weights "
            "inside it, and leave out quantize_weights=True"
        )


def check_takes_int8(optimizer: Optimizer) -> None:
    """Raise ValueError unless it could step 8-bit weights."""
    weight = Int8Weight.of(torch.empty(64, 128, device="meta"))
    group = next(iter(optimizer.param_groups), optimizer.defaults)
    try:
        optimizer.check_parameter_suits(weight, group)
        check_suits_int8(weight, Precision.of(group))
    except ValueError as error:
        raise ValueError(f"cannot step this model's matrices: {error}") from None


class _Attached(torch.optim.Optimizer):
    """Trainer takes only a subclass of this class, and we choose ours once training starts."""

    def __new__(cls, groups: Any, build: Callable[[Any], Optimizer]) -> Any:
        return build(groups)


def _build(trainer: Any, algorithm: Any, options: Mapping[str, Any], groups: Any) -> Optimizer:
    args = trainer.args
    kind, implied = _chosen(args, algorithm)
    settings = {**implied, **_optim_args(args, algorithm), **options}
    count = _BETAS.get(kind.__name__, 0)
    usual = (args.adam_beta1, args.adam_beta2, _BETA3)[:count]
    betas = tuple(settings.pop(f"beta{i}", beta) for i, beta in enumerate(usual, 1))
    forwarded = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    _check_none_is_given_twice(forwarded, options)
    if count:
        takes_eps = "eps" in inspect.signature(kind).parameters
        forwarded |= {"betas": betas} | ({"eps": args.adam_epsilon} if takes_eps else {})
    if issubclass(kind, Muon):
        adamw = forwarded | {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        # With this gain, a learning rate that suits AdamW suits Muon too.
        forwarded |= {"adjust_lr_fn": "match_rms_adamw"}
        settings["adamw"] = adamw | dict(settings.get("adamw") or {})
        split = {key: settings.pop(key) for key in ("experts", "heads") if key in settings}
        groups = param_groups(trainer.model, **split)
    built: Optimizer = kind(groups, **forwarded | settings)
    return built


def _check_none_is_given_twice(forwarded: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    if twice := forwarded.keys() & options.keys():
        raise TypeError(f"{twice.pop()} comes from the TrainingArguments; set it there")


def _chosen(args: Any, algorithm: Any) -> tuple[Any, dict[str, Any]]:
    """The class, and the options that the name in `args.optim` stands for."""
    if isinstance(algorithm, type) and issubclass(algorithm, Optimizer):
        return algorithm, _AS_TRAINERS_ADAFACTOR if issubclass(algorithm, Adafactor) else {}
    if algorithm is not None:
        if not isinstance(algorithm, str) or algorithm.lower() not in BY_LOWER_CASE_NAME:
            raise ValueError(f"algorithm must be one of {', '.join(OPTIMIZERS)}, not {algorithm!r}")
        if algorithm.lower() == "adafactor":  # torch's would take far smaller steps at this lr
            return Adafactor, _AS_TRAINERS_ADAFACTOR
        return BY_LOWER_CASE_NAME[algorithm.lower()], {}
    name = getattr(args.optim, "value", args.optim)
    if name == "adafactor":
        return Adafactor, _AS_TRAINERS_ADAFACTOR
    if name == "schedule_free_adamw":
        return AdamWScheduleFree, {"warmup_steps": args.warmup_steps}
    if not (match := _OPTIM.fullmatch(name)):
        raise ValueError(
            f"lowbit has no optimizer for optim={name!r}; name one, as in attach(trainer, 'AdamW')"
        )
    paged, stem, bits = match.groups()
    return BY_LOWER_CASE_NAME[stem], {"bits": int(bits or 8), "offload": bool(paged)}


def _optim_args(args: Any, algorithm: Any) -> dict[str, Any]:
    """They belong to `args.optim`, so they do not count for another algorithm."""
    if algorithm is not None or not args.optim_args:
        return {}
    settings = _settings_in(args.optim_args)
    settings.pop(QUANTIZE_WEIGHTS, None)
    settings.pop("bf16_stochastic_round", None)  # torchao's, for what we always do
    return settings


def _settings_in(optim_args: str) -> dict[str, Any]:
    return text.settings(re.split(r",(?=\s*\w+\s*=)", optim_args))


def trainer_optimizer(args: Any, **options: Any) -> tuple[type[AdamW], dict[str, Any]]:
    """The value for Trainer's `optimizer_cls_and_kwargs`: lowbit's AdamW, set from `args`.

    Trainer itself passes none of `args` to such a class. This forwards the learning rate, the
    betas, eps and the weight decay, as they are now. `options` are AdamW's other arguments.

        Trainer(model, args, optimizer_cls_and_kwargs=trainer_optimizer(args, bits=8))
    """
    if not hasattr(args, "adam_epsilon"):
        raise TypeError(f"trainer_optimizer takes TrainingArguments, not a {type(args).__name__}")
    forwarded = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }
    _check_none_is_given_twice(forwarded, options)
    AdamW([torch.empty(0)], **forwarded, **options)  # a mistake raises now, not inside train()
    return AdamW, forwarded | options

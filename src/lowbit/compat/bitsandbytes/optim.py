"""Every optimizer class of `bitsandbytes.optim` 0.51, made from one table.

Each is a subclass of one of lowbit's, with bitsandbytes' arguments and defaults, and after
them any keyword of that subclass's base.
"""

import warnings
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any, ClassVar, NamedTuple

import torch

from lowbit.checkpoint.bitsandbytes import as_betas, from_betas
from lowbit.compat.bitsandbytes.capped import CappedAdamW, CappedSGD
from lowbit.compat.bitsandbytes.overrides import GlobalOptimManager, translated
from lowbit.optim.adagrad import Adagrad as _Adagrad
from lowbit.optim.adam import AdamW as _AdamW
from lowbit.optim.ademamix import AdEMAMix as _AdEMAMix
from lowbit.optim.base import Optimizer
from lowbit.optim.lion import Lion as _Lion
from lowbit.optim.rmsprop import RMSprop as _RMSprop
from lowbit.optim.sgd import SGD as _SGD
from lowbit.state.optimizer_view import Group


class _Family(NamedTuple):
    """Its classes are NAME, NAME8bit and NAME32bit, and perhaps each of those after "Paged"."""

    base: type[Optimizer]
    arguments: dict[str, Any]
    ignored: tuple[str, ...] = ()  # by bitsandbytes, and not here
    paged: bool = False  # then it has `is_paged` too
    always_optim_bits: bool = False  # or else only where the name has no width


_STATE = {"optim_bits": 32, "args": None, "min_8bit_size": 4096}
_MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
_ADAM = {"lr": 1e-3, **_MOMENTS, **_STATE}
_MOMENTUM = {"momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
_HEAVY_BALL = {"lr": Parameter.empty, **_MOMENTUM, **_STATE}
_LAMB = {"lr": 1e-3, "bias_correction": True, **_MOMENTS, "adam_w_mode": True, **_STATE}
_ADEMAMIX = {"lr": 1e-3, "betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "t_alpha": None}
_ADEMAMIX |= {"t_beta3": None, "eps": 1e-8, "weight_decay": 0.01}
_ADAGRAD = {"lr": 0.01, "lr_decay": 0, "weight_decay": 0, "initial_accumulator_value": 0}
_RMSPROP = {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0, "momentum": 0}

_FAMILIES = {
    "Adam": _Family(_AdamW, _ADAM, ("amsgrad",), paged=True, always_optim_bits=True),
    "AdamW": _Family(_AdamW, _ADAM | {"weight_decay": 0.01}, ("amsgrad",), True, True),
    "AdEMAMix": _Family(_AdEMAMix, _ADEMAMIX | {"optim_bits": 32, "min_8bit_size": 4096}, (), True),
    "Lion": _Family(
        _Lion, {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0, **_STATE}, (), True
    ),
    "SGD": _Family(_SGD, _HEAVY_BALL, ("dampening", "nesterov")),
    "RMSprop": _Family(_RMSprop, {**_RMSPROP, "centered": False, **_STATE}, ("momentum",)),
    "Adagrad": _Family(_Adagrad, {**_ADAGRAD, "eps": 1e-10, **_STATE}, always_optim_bits=True),
    "LAMB": _Family(CappedAdamW, _LAMB | {"max_unorm": 1.0}, ("amsgrad",)),
    "LARS": _Family(CappedSGD, _HEAVY_BALL | {"max_unorm": 0.02}, ("dampening", "nesterov")),
}


class _Adapter(Optimizer):
    _signature: ClassVar[Signature]
    _fixed: ClassVar[dict[str, Any]]  # by the class's name
    _ignored: ClassVar[tuple[str, ...]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = self._signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        del given["self"]
        params, extra, holder = given.pop("params"), given.pop("options"), given.pop("args", None)
        self._refuse_what_would_be_ignored(given)
        if isinstance(betas := given.get("betas"), str):
            given["betas"] = tuple(map(float, betas.strip("() ").split(",")))
        settings = translated(given) | self._fixed
        if holder is not None:  # an object whose attributes replace these arguments
            names = (
                "optim_bits",
                "min_8bit_size",
                "skip_zeros",
                "percentile_clipping",
                "block_wise",
            )
            settings |= translated({x: getattr(holder, x) for x in names if hasattr(holder, x)})
            if (cap := getattr(holder, "max_unorm", 0.0)) or "max_unorm" in settings:
                settings["max_unorm"] = cap
        for key in filter(settings.get, self._ignored):
            message = (
                f"bitsandbytes ignores {key}={settings[key]!r}; here it acts, as in torch. Leave "
                "it out to keep your results"
            )
            warnings.warn(message, stacklevel=3)
        settings |= translated(extra)
        if "betas" in settings and "betas" not in given:  # rebuilt from `defaults`
            settings |= from_betas(self, settings.pop("betas"))
        super().__init__(params, **settings)
        # bitsandbytes keeps momentum and the like as "betas", and schedulers go by that.
        for group in (self.defaults, *self.param_groups):
            group |= as_betas(self, group) | group

    def _refuse_what_would_be_ignored(self, given: dict[str, Any]) -> None:
        """A class with a width in its name still lists arguments that the width rules out."""
        name, bits = type(self).__name__, self._fixed.get("bits")
        if bits and "optim_bits" in given:
            default = self._signature.parameters["optim_bits"].default
            if given["optim_bits"] not in (default, bits):
                raise ValueError(
                    f"{name} cannot have optim_bits={given['optim_bits']}; leave it out, or take "
                    "the class that has that width in its name"
                )
        # 1.0 is LAMB's default, and 0 asks for no cap.
        if bits == 8 and isinstance(self, CappedAdamW) and given["max_unorm"] not in (0, 1.0):
            raise ValueError(
                f"{name} cannot have max_unorm={given['max_unorm']}, because tensors with 8-bit "
                "state get no cap; use LAMB32bit"
            )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and (usual := as_betas(self, self.defaults)):
            own = as_betas(self, self.defaults | param_group)
            if own != usual and "betas" not in param_group:
                message = (
                    "bitsandbytes ignores a group's momentum, dampening and alpha; here they act. "
                    "Leave them out to keep your results"
                )
                warnings.warn(message, stacklevel=2)
            param_group |= own | param_group
        super().add_param_group(param_group)

    def defaults_for(self, group: Group) -> Group:
        return self.defaults | as_betas(self, self.defaults | group)

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """State goes to its parameter's device in any case, unless it is paged."""
        groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
        if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
            with_betas = [as_betas(self, self.defaults | group) | group for group in groups]
            state_dict = state_dict | {"param_groups": with_betas}  # torch's have none
        super().load_state_dict(state_dict)

    @property
    def identifying_keys(self) -> tuple[str, ...]:
        theirs = as_betas(self, self.defaults)
        return tuple(key for key in super().identifying_keys if key not in theirs)

    def check_parameter_suits(self, param: torch.Tensor, group: Group) -> None:
        if written := {"state1", "state2"}.intersection(self.state.get(param, ())):
            raise ValueError(
                f"other code has written {min(written)!r}, which only bitsandbytes itself reads. "
                "Remove it, and edit torch's keys inside `with optimizer.dense_state():`"
            )

    def settings_of_each(
        self, params: Sequence[torch.Tensor], groups: Sequence[Group]
    ) -> Sequence[Group]:
        for group in dict(zip(map(id, groups), groups, strict=True)).values():
            group |= from_betas(self, group["betas"])  # schedulers write to "betas"
        manager = GlobalOptimManager.get_instance()
        if "max_unorm" not in self.defaults and not manager.has_overrides_for_any(params):
            return groups
        return list(map(self._own_settings, params, groups))

    def _own_settings(self, param: torch.Tensor, group: Group) -> Group:
        overrides = GlobalOptimManager.get_instance().overrides_for(param)
        if overrides.get("max_unorm") and "max_unorm" not in group:
            raise ValueError("only LAMB and LARS can have a max_unorm; leave it out")
        settings = group | overrides if overrides else group
        settings |= from_betas(self, settings["betas"])
        # Its 8-bit kernels have no cap, and learning rates have been tuned to that.
        uncapped = settings["bits"] != 32 and param.numel() >= settings["min_size"]
        if uncapped and settings.get("max_unorm"):
            settings = settings | {"max_unorm": 0.0}
        if overrides:
            self.check_whole_group(dict(settings), resumed=True)
        return settings


def _make(name: str, family: _Family, arguments: dict[str, Any], fixed: dict[str, Any]) -> type:
    def __init__(self: _Adapter, *args: Any, **kwargs: Any) -> None:
        _Adapter.__init__(self, *args, **kwargs)

    listed = {"self": Parameter.empty, "params": Parameter.empty, **arguments}
    parameters = [
        Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=x) for k, x in listed.items()
    ]
    signature = Signature([*parameters, Parameter("options", Parameter.VAR_KEYWORD)])
    vars(__init__)["__signature__"] = signature
    about = f"bitsandbytes' {name}, as lowbit's {family.base.__name__}."
    members = {"_signature": signature, "_fixed": fixed, "_ignored": family.ignored}
    members |= {"__init__": __init__, "__module__": __name__, "__doc__": about}
    return type(name, (_Adapter, family.base), members)


def _variant(stem: str, bits: int | None, paged: bool) -> type:
    family = _FAMILIES[stem]
    name = "Paged" * paged + stem + (f"{bits}bit" if bits else "")
    arguments = dict(family.arguments)
    if bits and not family.always_optim_bits:
        del arguments["optim_bits"]
    if name == "Adagrad8bit":
        arguments["optim_bits"] = 8
    if bits == 8:  # these refuse amsgrad, so no run can have relied on its being ignored
        family = family._replace(ignored=tuple(x for x in family.ignored if x != "amsgrad"))
    if family.paged and (not paged or stem == "Adam"):
        arguments["is_paged"] = False
    fixed = ({"bits": bits} if bits else {}) | ({"offload": True} if paged else {})
    return _make(name, family, arguments, fixed)


_PYTORCH_LARS = {"lr": 0.01, **_MOMENTUM, "max_unorm": 0.02}
_CLASSES = [
    _make("PytorchLARS", _Family(CappedSGD, {}), _PYTORCH_LARS, {"bits": 32}),
    *(
        _variant(stem, bits, paged)
        for stem, family in _FAMILIES.items()
        for bits in (None, 8, 32)
        for paged in {False, family.paged}
    ),
]
globals().update({made.__name__: made for made in _CLASSES})
__all__ = ["GlobalOptimManager", *sorted(made.__name__ for made in _CLASSES)]


def __getattr__(name: str) -> Any:
    """With this, type checkers accept the names that the table makes."""
    raise AttributeError(f"bitsandbytes.optim has no {name!r}")

"""bitsandbytes' settings for single parameters, and its names for lowbit's options."""

import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

_RENAMED = {"optim_bits": "bits", "min_8bit_size": "min_size", "is_paged": "offload"}
#: Settings that lowbit lacks: the value at which each does nothing, and what to use.
_LACKING = {
    "percentile_clipping": (100, "use max_grad_norm"),
    "block_wise": (True, "for one scale per tensor, use block_size='tensor'"),
    "skip_zeros": (False, "every element steps"),
    "bias_correction": (True, "bitsandbytes ignores it"),
    "adam_w_mode": (True, "bitsandbytes ignores it"),
}
_OVERRIDABLE = {"bits", "min_size", "lr", "betas", "eps", "weight_decay", "max_unorm"}
_OVERRIDABLE |= {"alpha", "t_alpha", "t_beta3"}


def translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Under lowbit's names. Raises ValueError for one that would have no effect."""
    for key, (idle, advice) in _LACKING.items():
        if settings.get(key, idle) != idle:
            raise ValueError(f"{key} can only be {idle}, not {settings[key]!r}: {advice}")
    return {_RENAMED.get(key, key): x for key, x in settings.items() if key not in _LACKING}


class GlobalOptimManager:
    """Overrides for single parameters, which the optimizers of this package read at each step.

    They may be given in any order with building the optimizer, and are not saved with it.
    Those given to the real package's manager count too, and these take precedence over them.
    """

    def __init__(self) -> None:
        raise RuntimeError("there is only one: call GlobalOptimManager.get_instance()")

    @classmethod
    @cache
    def get_instance(cls) -> "GlobalOptimManager":
        manager = cls.__new__(cls)
        manager.initialize()
        return manager

    def initialize(self) -> None:
        """Forget every override."""
        self._by_parameter = WeakIdKeyDictionary()
        self._by_module: WeakKeyDictionary[torch.nn.Module, dict[str, dict[str, Any]]]
        self._by_module = WeakKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """There is no need to: an override follows its parameter from device to device."""

    def override_config(
        self,
        parameters: torch.Tensor | Iterable[torch.Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Set one key, or those of a dict, such as "optim_bits" or "lr"."""
        settings = _checked({**({} if key is None else {key: value}), **(key_value_dict or {})})
        params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not all(isinstance(param, torch.Tensor) for param in params):
            raise TypeError("override_config takes a parameter, or several")
        for param in params:
            self._by_parameter[param] = self._by_parameter.get(param, {}) | settings

    def register_module_override(
        self, module: torch.nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """For whichever parameter the module has under that name when it steps."""
        if not isinstance(getattr(module, param_name, None), torch.Tensor):
            raise ValueError(f"this {type(module).__name__} has no parameter {param_name!r}")
        settings, named = _checked(config), self._by_module.setdefault(module, {})
        named[param_name] = named.get(param_name, {}) | settings

    def has_overrides_for_any(self, params: Iterable[torch.Tensor]) -> bool:
        ids = {*_real_manager_overrides(), *map(id, self._by_parameter)}
        ids.update(id(param) for param, _ in self._module_overrides())
        return bool(ids) and not ids.isdisjoint(map(id, params))

    def overrides_for(self, param: torch.Tensor) -> dict[str, Any]:
        requested = _real_manager_overrides().get(id(param))
        found = _checked(requested) if requested else {}
        found |= self._by_parameter.get(param, {})
        for overridden, settings in self._module_overrides():
            if overridden is param:
                found |= settings
        return found

    def _module_overrides(self) -> Iterator[tuple[object, dict[str, Any]]]:
        for module, named in self._by_module.items():
            for name, settings in named.items():
                yield getattr(module, name, None), settings


def _real_manager_overrides() -> Mapping[int, Mapping[str, Any]]:
    """What bitsandbytes' own manager has been asked for, by the id of each parameter.

    Trainer and PEFT take our classes for bitsandbytes' because of their names, and then ask that
    manager for 32-bit embeddings. If nobody has imported the package, nobody has asked.
    """
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    if module is None:
        return {}
    manager = module.GlobalOptimManager.get_instance()
    by_module = {
        id(getattr(owner, name, None)): config
        for owner, name, config in manager.module_weight_config_triple
    }
    # As in bitsandbytes, a module's override replaces one that was given for its parameter.
    return ChainMap(by_module, manager.pid2config)


def _checked(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = translated(config)
    if strays := settings.keys() - _OVERRIDABLE:
        raise ValueError(
            f"{strays.pop()!r} cannot be overridden for a single parameter; give that parameter a "
            "group of its own"
        )
    return settings

"""Parameter groups for a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lowbit.nn import PinnedEmbedding
from lowbit.optim.muon_groups import WithTableRows
from lowbit.state.options import DEFAULTS, check

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_ROUTERS = ("gate", "router", "shared_expert_gate")


def param_groups(
    model: nn.Module,
    weight_decay: float | None = None,
    *,
    embedding_bits: int | None = None,
    heads: Iterable[nn.Module] = (),
    adamw: Mapping[str, Any] | None = None,
    experts: bool = False,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[dict[str, Any]]:
    """Split a model's trainable parameters into groups, for any lowbit optimizer.

    Biases, norms and other parameters of under two dimensions get no weight decay. A
    `StableEmbedding` gets a group with `bits=32`, which holds even if a wrapper replaces its
    weight later. A tied weight appears once, as an embedding if it is one. Each group has a
    "name", and empty ones are left out.

    `use_muon` is true for the hidden layers' matrices. Only `Muon` reads it. An embedding's
    adapters, such as PEFT's, are listed with those, and `Muon` moves them to a group for AdamW.

    Args:
        model: the module to take the parameters from.
        weight_decay: for the parameters that decay. None leaves it to the optimizer.
        embedding_bits: `bits` for ordinary embedding tables. None leaves it to the optimizer.
        heads: output layers, which Muon should leave to AdamW. That of a Hugging Face language
            model is found without this.
        adamw: settings, such as "lr", for the groups that Muon leaves to AdamW.
        experts: for a mixture of experts, give Muon the 3-D stacks of experts' matrices, and
            leave routers and 2-D biases to AdamW. The groups then differ from those without it.
        overrides: by a parameter's name, settings of its own, such as `Monitor` suggests. Such
            parameters go into further groups.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8))
        >>> for group in param_groups(model, weight_decay=0.1, embedding_bits=32):
        ...     print([tuple(param.shape) for param in group.pop("params")], group)
        [(8, 8)] {'name': 'decay', 'use_muon': True, 'weight_decay': 0.1}
        [(8,)] {'name': 'no_decay', 'use_muon': False, 'weight_decay': 0.0}
        [(100, 8)] {'name': 'embedding', 'use_muon': False, 'weight_decay': 0.1, 'bits': 32}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, not a {type(model).__name__}")
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    bits = {} if embedding_bits is None else {"bits": embedding_bits}
    check({**DEFAULTS, **bits})
    others = {"use_muon": False, **decay, **(adamw or {})}
    settings: dict[str, dict[str, Any]] = {
        "decay": {"use_muon": True, **decay},
        "other_decay": others,
        "no_decay": {**others, "weight_decay": 0.0},
        "embedding": {**others, **bits},
        "stable_embedding": {**others, "bits": 32},
    }
    tables = {m.weight for m in model.modules() if isinstance(m, _EMBEDDINGS)}
    stable = {m.weight for m in model.modules() if isinstance(m, PinnedEmbedding)}
    outputs = {param for head in _heads(model, heads) for param in head.parameters()}
    stacks, not_hidden = _experts_and_their_helpers(model) if experts else (set(), set())
    members: dict[str, list[nn.Parameter]] = {kind: [] for kind in settings}
    for param in model.parameters():
        if not param.requires_grad:
            continue
        if param in stable:
            kind = "stable_embedding"
        elif param in tables:
            kind = "embedding"
        elif param.dim() < 2:
            kind = "no_decay"
        else:
            is_matrix = (param.dim() == 2 or param in stacks) and not param.is_complex()
            hidden = is_matrix and param not in outputs and param not in not_hidden
            kind = "decay" if hidden else "other_decay"
        members[kind].append(param)
    own = _own_settings(model, overrides or {})
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for kind, params in members.items():
        for param in params:
            extra = own.get(param, {})
            empty = {"params": [], "name": kind, **settings[kind], **extra}
            groups.setdefault((kind, repr(extra)), empty)["params"].append(param)
    adapters = _adapters_of_tables(model)
    for group in groups.values():
        rows, extra = adapters.intersection(group["params"]), own.get(group["params"][0], {})
        if rows and group["use_muon"] and "use_muon" not in extra:
            for_adamw = {"name": "embedding", **settings["embedding"], **extra}
            group["params"] = WithTableRows(group["params"], rows, for_adamw)
    return list(groups.values())


def _adapters_of_tables(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of embeddings, of their parametrizations, and of PEFT's layers around them."""
    found: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, _EMBEDDINGS):
            found.update(module.parameters(recurse=False))
            found.update(getattr(module, "parametrizations", nn.Module()).parameters())
        elif isinstance(dict(module.named_children()).get("base_layer"), _EMBEDDINGS):
            found.update(module.parameters())
    return found


def _own_settings(
    model: nn.Module, overrides: Mapping[str, Mapping[str, Any]]
) -> dict[nn.Parameter, dict[str, Any]]:
    named = dict(model.named_parameters(remove_duplicate=False))
    for name in overrides.keys() - named.keys():
        raise ValueError(
            f"overrides names {name!r}, which is no parameter of the model; take the names from "
            "model.named_parameters()"
        )
    return {named[name]: dict(sorted(settings.items())) for name, settings in overrides.items()}


def stacked_experts(model: nn.Module) -> set[nn.Parameter]:
    """The 3-D stacks of matrices. Models have no common class for these, so it goes by names."""
    return {
        param
        for path, module in model.named_modules()
        for name, param in module.named_parameters(recurse=False)
        if param.dim() == 3
        and not name.endswith("bias")
        and "expert" in f"{path} {type(module).__name__} {name}".lower()
    }


def _experts_and_their_helpers(model: nn.Module) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """The stacks of matrices, and then the routers' parameters and the biases."""
    stacks = stacked_experts(model)
    helpers = {x for name, x in model.named_parameters() if name.endswith("bias")}
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in _ROUTERS or "router" in type(module).__name__.lower():
            helpers.update(module.parameters())
    if not stacks and all(param.dim() < 2 for param in helpers):
        raise ValueError(
            "experts=True, but the model has no stacked experts and no router; leave it out"
        )
    return stacks, helpers


def _heads(model: nn.Module, named: Iterable[nn.Module]) -> list[nn.Module]:
    heads, modules = [named] if isinstance(named, nn.Module) else list(named), set(model.modules())
    if strays := [head for head in heads if head not in modules]:
        raise ValueError(
            f"heads must be modules of the model, and a {type(strays[0]).__name__} is not"
        )
    finders = (getattr(module, "get_output_embeddings", None) for module in modules)
    found = (find() for find in finders if callable(find))
    return heads + [head for head in found if isinstance(head, nn.Module)]

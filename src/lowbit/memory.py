"""How much memory training takes, with each of the recipes for saving it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lowbit import text
from lowbit.engine.rule import TotalsRule
from lowbit.engine.tracing import gradient_storage
from lowbit.frameworks.wrappers import unwrapped
from lowbit.gradients.mode import mode_of
from lowbit.gradients.one_byte_sum import encoding_for_gradient
from lowbit.groups import param_groups
from lowbit.optim.adam import Adam, AdamW
from lowbit.optim.base import Optimizer
from lowbit.optim.catalogue import twin_of
from lowbit.optim.muon import Muon
from lowbit.optim.muon_groups import uses_muon
from lowbit.optim.schedule_free import AdamWScheduleFree
from lowbit.sharding.dtensors import local, shard_of
from lowbit.state.entry import bookkeeping_bytes
from lowbit.state.int8.packing import packed_size
from lowbit.state.int8.tensor import int8_part
from lowbit.state.optimizer_view import Group
from lowbit.state.options import DEFAULTS, FACTORED, FORMAT_OPTIONS, Precision
from lowbit.state.storage import Storage, TensorSpec, full_precision
from lowbit.state.weight import Weight
from lowbit.weights import selection


class Usage(NamedTuple):
    """In bytes, on this rank. Activations and buffers come on top."""

    weights: int
    gradients: int
    state: int

    @property
    def total(self) -> int:
        return sum(self)


class Recipe(NamedTuple):
    """The weights' dtype, the optimizer's options, and the name of the gradient mode."""

    dtype: torch.dtype
    options: dict[str, Any]
    mode: str | None = None
    has_int8_weights: bool = False


_TWO_BITS = "factored, 2-bit"
RECIPES = {
    "fp32 state": Recipe(torch.float32, {"bits": 32}),
    "8-bit": Recipe(torch.float32, {}),
    "4-bit": Recipe(torch.float32, {"bits": 4}),
    "factored": Recipe(torch.float32, {FACTORED: True}),
    "factored, 4-bit": Recipe(torch.float32, {FACTORED: True, "bits": 4}),
    _TWO_BITS: Recipe(torch.float32, {FACTORED: True, "bits": 2}),
    "bf16": Recipe(torch.bfloat16, {}),
    "bf16, master_bits=24": Recipe(torch.bfloat16, {"master_bits": 24}),
    "bf16, quantize_gradients": Recipe(torch.bfloat16, {}, "quantize_gradients"),
    "bf16, step_in_backward": Recipe(torch.bfloat16, {}, "step_in_backward"),
    "bf16, step_in_backward, 4-bit": Recipe(torch.bfloat16, {"bits": 4}, "step_in_backward"),
    "bf16, step_in_backward, factored, 4-bit": Recipe(
        torch.bfloat16, {FACTORED: True, "bits": 4}, "step_in_backward"
    ),
    "int8 weights, quantize_gradients": Recipe(torch.bfloat16, {}, "quantize_gradients", True),
    "int8 weights, quantize_gradients, factored": Recipe(
        torch.bfloat16, {FACTORED: True}, "quantize_gradients", True
    ),
    "int8 weights, step_in_backward": Recipe(torch.bfloat16, {}, "step_in_backward", True),
    "int8 weights, step_in_backward, factored": Recipe(
        torch.bfloat16, {FACTORED: True}, "step_in_backward", True
    ),
}
AS_IT_IS = "this optimizer"


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Print it for a table.

    Attributes:
        algorithm: that the recipes are for. It is AdamW for one that lowbit lacks.
        parameters: how many there are, on this rank, and `trainable` those with state.
        recipes: each one's bytes, once every trainable parameter has stepped.
        unquantized: for each tensor that keeps fp32 state, by name, the reason.
        saving_nothing: for each tensor whose rows are so short that its quantized state is no
            smaller than fp32 state, by name, the length of its rows.
        with_adamw: how many of the trainable parameters Muon leaves to AdamW.
        second_moments: for each tensor with a 2-bit momentum, by name, "factored" or "4-bit".
            It is for the optimizer itself if that has `bits=2`, and else for the 2-bit recipe.
    """

    algorithm: str
    parameters: int
    trainable: int
    recipes: dict[str, Usage]
    unquantized: dict[str, str]
    saving_nothing: dict[str, int]
    with_adamw: int = 0
    second_moments: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"saving_nothing": {}, "second_moments": {}} | state)  # new since 0.1

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, for `json.dumps`."""
        recipes = {name: {**x._asdict(), "total": x.total} for name, x in self.recipes.items()}
        return {**vars(self), "recipes": recipes}

    def __repr__(self) -> str:
        rows = [
            (name, *map(text.size, (*x, x.total)), f"{x.total / max(self.parameters, 1):.2f}")
            for name, x in self.recipes.items()
        ]
        trained = f"{self.trainable:,} are trained with {self.algorithm}"
        if self.with_adamw:
            with_muon = f"{self.trainable - self.with_adamw:,} with {self.algorithm}"
            trained = f"{self.trainable:,} are trained: {with_muon}, {self.with_adamw:,} with AdamW"
        lines = [f"{self.parameters:,} parameters, of which {trained}\n"]
        lines += [text.table(("recipe", *Usage._fields, "total", "per parameter"), rows)]
        lines += ["\nActivations are left out, and in a gradient mode so is the largest gradient."]
        for names, reason in text.summarised(self.unquantized):
            lines += [f"fp32 state for {names}: {reason}."]
        for names, kind in text.summarised(self.second_moments):
            lines += [f"Beside a 2-bit momentum, the second moment is {kind} for {names}."]
        if self.saving_nothing:
            (name, length), *rest = self.saving_nothing.items()
            others = f" and {len(rest)} more" * bool(rest)
            lines += [
                f"No saving for {text.printable(name)}{others}: in rows of {length}, the scales "
                "take what the codes save. A group with bits=32 needs no more memory."
            ]
        return "\n".join(lines)


def memory_report(
    source: torch.nn.Module | torch.optim.Optimizer,
    optimizer: Callable[..., Optimizer] | None = None,
) -> MemoryReport:
    """The bytes of weights, gradients and state under each recipe. It allocates nothing.

    Args:
        source: a model, which may be on the meta device, or a live optimizer, torch's too. The
            first row is then that optimizer's own, and only its parameters count.
        optimizer: for a model, what makes its optimizer from groups. The default is `AdamW`.

    Examples:
        >>> with torch.device("meta"):
        ...     report = memory_report(torch.nn.Linear(4096, 4096))
        >>> report.recipes["8-bit"].state, report.unquantized
        (34373672, {'bias': '1-D and under 65536 elements'})
    """
    return itemised_report(source, optimizer, experts=False)[0]


def itemised_report(
    source: torch.nn.Module | torch.optim.Optimizer,
    optimizer: Callable[..., Optimizer] | None,
    experts: bool,
) -> tuple[MemoryReport, dict[str, dict[str, Usage]]]:
    """The report, and for each recipe the share of each parameter, by name.

    With `experts`, the recipes with 8-bit weights give those to stacked experts too.
    """
    live = unwrapped(source)
    names: dict[torch.Tensor, str] = {}
    if isinstance(source, torch.nn.Module):
        names = {param: name for name, param in source.named_parameters()}
        if not (groups := param_groups(source)):
            raise ValueError(
                "the model has no trainable parameter; set requires_grad on those that you train"
            )
        ours, live = (optimizer or AdamW)(groups), None
        if not isinstance(ours, Optimizer):
            raise TypeError(f"optimizer must make one of lowbit's, not a {type(ours).__name__}")
    elif isinstance(live, torch.optim.Optimizer) and optimizer is None:
        ours = live if isinstance(live, Optimizer) else twin_of(live)
    else:
        raise TypeError(
            "memory_report takes a model and perhaps an optimizer's class, or an optimizer"
        )
    members = ours.current_view().members()
    trained: dict[torch.Tensor, Group] = {}
    labels = (
        x for g in ours.param_groups for x in g.get("param_names") or [None] * len(g["params"])
    )
    for (param, number, group), label in zip(members, labels, strict=False):
        names.setdefault(param, f"parameter {number}" if label is None else label)
        if param.requires_grad:
            trained[param] = group

    for_int8 = _for_int8(source, list(names), experts)

    def shares(recipe: Recipe | None) -> list[Usage]:
        return [_usage(ours, x, trained.get(x), recipe, x in for_int8) for x in names]

    itemised = {
        name: shares(recipe)
        for name, recipe in RECIPES.items()
        if _suits(ours, recipe) and (for_int8 or not recipe.has_int8_weights)
    }
    recipes = {name: _summed(each) for name, each in itemised.items()}
    if live is ours:
        recipes = {AS_IT_IS: _summed(shares(None))} | recipes
    elif isinstance(live, torch.optim.Optimizer) and live.state:  # another's can only be measured
        recipes = {AS_IT_IS: _summed(shares(None))._replace(state=state_bytes(live))} | recipes
    unquantized, saving_nothing = {}, {}
    for param, group in trained.items():
        settings = group if ours is live else _following(ours, group, RECIPES["8-bit"])
        if reason := Precision.of(settings).why_unquantized(param):
            unquantized[names[param]] = reason
        elif _saves_nothing(ours, param, settings):
            saving_nothing[names[param]] = shard_of(param).layout(param.is_complex()).row_length
    has_two_bits = ours is live and any(group["bits"] == 2 for group in trained.values())
    second_moments = {}
    for param, group in trained.items() if has_two_bits or _TWO_BITS in recipes else ():
        settings = group if has_two_bits else _following(ours, group, RECIPES[_TWO_BITS])
        storage = _storage(ours, param, settings, param.dtype)
        if storage.encoding and storage.encoding.bits == 2:
            second_moments[names[param]] = "factored" if storage.small_slots else "4-bit"
    count, trainable = (
        sum(local(param).numel() for param in params) for params in (names, trained)
    )
    left_out = [
        x for x, group in trained.items() if isinstance(ours, Muon) and not uses_muon(group)
    ]
    with_adamw, name = sum(local(param).numel() for param in left_out), type(ours).__name__
    report = MemoryReport(
        name, count, trainable, recipes, unquantized, saving_nothing, with_adamw, second_moments
    )
    return report, {key: dict(zip(names.values(), x, strict=True)) for key, x in itemised.items()}


def own_usage(optimizer: Optimizer) -> Usage:
    """The first row of its report, for its trainable parameters alone."""
    groups = {x.param: x.group for x in optimizer.current_view().members() if x.param.requires_grad}
    return _summed([_usage(optimizer, x, group, None, False) for x, group in groups.items()])


def _summed(each: list[Usage]) -> Usage:
    return Usage(*map(sum, zip(Usage(0, 0, 0), *each, strict=True)))


def without_int8_recipes(report: MemoryReport) -> MemoryReport:
    kept = {name: x for name, x in report.recipes.items() if not RECIPES[name].has_int8_weights}
    return replace(report, recipes=kept)


def _for_int8(source: object, params: list[torch.Tensor], experts: bool) -> set[torch.Tensor]:
    """Those that `quantize_weights` takes. Without a model, every large matrix counts."""
    if any(map(selection.is_sharded, params)):
        return set()
    if isinstance(source, torch.nn.Module):
        return set(params) - selection.reasons_to_leave_alone(source, experts=experts).keys()
    return {param for param in params if not selection.why_unsuited(param)}


def _saves_nothing(optimizer: Optimizer, param: torch.Tensor, group: Group) -> bool:
    """Every row has scales of its own, which outweigh the codes if the rows are very short."""
    storage = _storage(optimizer, param, group, param.dtype).simplest()
    storage = replace(storage, dtype=full_precision(param.dtype))
    quantized, plain = (
        _spec_bytes(*x.specs(shard_of(param))) for x in (storage, replace(storage, encoding=None))
    )
    return quantized >= plain > 0


def _storage(
    optimizer: Optimizer, param: torch.Tensor, group: Group, dtype: torch.dtype
) -> Storage:
    encoding = Precision.of(group).encoding_for(param)
    rule = optimizer.rule(group).for_parameter(param, encoding is not None)
    return Storage(rule.slots, encoding, full_precision(dtype))


def _suits(optimizer: Optimizer, recipe: Recipe) -> bool:
    groups = optimizer.param_groups
    if recipe.has_int8_weights and isinstance(optimizer, AdamWScheduleFree):
        return False
    if FACTORED in recipe.options:
        return isinstance(optimizer, Adam) and not any(group["amsgrad"] for group in groups)
    needs_totals = isinstance(optimizer.rule(groups[0]), TotalsRule)
    return recipe.mode != "step_in_backward" or not needs_totals


def _following(optimizer: Optimizer, group: Group, recipe: Recipe) -> Group:
    """A group that has asked for 32 bits, where the others have fewer, keeps them."""
    options = {key: x for key, x in DEFAULTS.items() if key in FORMAT_OPTIONS}
    options |= {FACTORED: False} | recipe.options
    options["min_size"] = group["min_size"]
    return (
        group
        | options
        | ({"bits": 32} if group["bits"] == 32 != optimizer.defaults["bits"] else {})
    )


def _usage(
    optimizer: Optimizer,
    param: torch.Tensor,
    group: Group | None,
    recipe: Recipe | None,
    suits_int8: bool,
) -> Usage:
    cast = recipe and param.dtype in (torch.float32, torch.bfloat16, torch.float16)
    dtype, shard = recipe.dtype if recipe and cast else param.dtype, shard_of(param)
    is_int8 = (suits_int8 and recipe.has_int8_weights) if recipe else int8_part(param) is not None
    weights = packed_size(shard.shape) if is_int8 else math.prod(shard.shape) * dtype.itemsize
    if group is None:
        return Usage(weights, 0, 0)
    gradients = math.prod(shard.shape) * (_own_gradient_dtype(param) or dtype).itemsize
    group = _following(optimizer, group, recipe) if recipe else group
    precision = Precision.of(group)
    live_mode = mode_of(optimizer.step_engine)
    mode = recipe.mode if recipe else live_mode and live_mode.name
    if mode == "quantize_gradients":
        stored = gradient_storage(full_precision(dtype), encoding_for_gradient(param, precision))
        gradients = _spec_bytes(*stored.specs(shard))
    storage = _storage(optimizer, param, group, dtype)
    state = _spec_bytes(*storage.specs(shard)) + bookkeeping_bytes(param)
    if residual := Weight.of(torch.int8 if is_int8 else dtype, precision.master_bits).residual:
        state += _spec_bytes(residual.spec(shard.shape))
    return Usage(weights, 0 if mode == "step_in_backward" else gradients, state)


def _own_gradient_dtype(param: torch.Tensor) -> torch.dtype | None:
    """The dtype of the parameter's gradient, if `grad_dtype` sets it apart from the weight's."""
    dtype = getattr(param, "grad_dtype", None) if param.is_leaf else None
    if dtype is None and param.grad is not None:  # grad_dtype=None admits any dtype
        dtype = param.grad.dtype
    return None if dtype == param.dtype else dtype


def _spec_bytes(*specs: TensorSpec) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The bytes of every tensor in the state of any optimizer."""
    return sum(tensor.nbytes for tensor in tensors_in(list(optimizer.state.values())))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """In nested dicts and lists. Of a wrapper, such as a DTensor, the tensors that it holds."""
    if isinstance(value, torch.Tensor) and (flatten := getattr(value, "__tensor_flatten__", None)):
        value = [getattr(value, name) for name in flatten()[0]]
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)

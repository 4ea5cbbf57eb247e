"""Read the groups and state that bitsandbytes saves as those that torch would have."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lowbit.checkpoint import VERSION_KEY
from lowbit.ir.layout import ceil_div
from lowbit.state.optimizer_view import Algorithm, OptimizerView

_NESTED = "__bnb_optimizer_quant_state__"
#: Every key that bitsandbytes writes into a parameter's state. Any other is a wrapper's.
_OWN_KEYS = frozenset(
    [_NESTED, "step", "gnorm_vec", "unorm_vec"]
    + [f"{stem}{n}" for stem in ("state", "qmap", "absmax", "max", "new_max") for n in (1, 2)]
)
_BLOCK_SIZES = (256, 2048)
_CAPPED = "its own LAMB and LARS are in lowbit.compat.bitsandbytes"


class _Algorithm(NamedTuple):
    """Its files do not name their algorithm, but every group has `betas` and `eps`."""

    could_be: Callable[[Sequence[float], float], bool]
    first: tuple[str, ...]  # the slots in "state1"
    second: str | None = None  # that in "state2"
    betas: tuple[str, ...] | None = None  # their names here, if not "betas"
    ran_with: Mapping[str, Any] = {}  # whatever it was given


_ADAM = {"amsgrad": False, "decoupled_weight_decay": True}
_ALGORITHMS = {
    "Adam": _Algorithm(lambda b, _: len(b) == 2, ("exp_avg",), "exp_avg_sq", ran_with=_ADAM),
    "AdEMAMix": _Algorithm(lambda b, _: len(b) == 3, ("exp_avg", "exp_avg_slow"), "exp_avg_sq"),
    "Lion": _Algorithm(lambda b, eps: not eps and b[1] > 0, ("exp_avg",)),
    "SGD": _Algorithm(
        lambda b, eps: not eps and b[1] < b[0],
        ("momentum_buffer",),
        betas=("momentum", "dampening"),
        ran_with={"dampening": 0, "nesterov": False},
    ),
    "RMSprop": _Algorithm(
        lambda b, eps: eps > 0 and b[0] > 0,
        ("square_avg",),
        betas=("alpha", "momentum"),
        ran_with={"momentum": 0, "centered": False},
    ),
    "Adagrad": _Algorithm(
        lambda b, eps: not any(b) or eps == 1e-10,  # a scheduler may have written to its betas
        ("sum",),
        betas=(),
        ran_with={"lr_decay": 0, "initial_accumulator_value": 0},
    ),
}


def wrote(states: Mapping[Any, Any], groups: Sequence[Any]) -> bool:
    if any(isinstance(group, Mapping) and VERSION_KEY in group for group in groups):
        return False
    if states:
        return any(
            isinstance(x, Mapping) and (_NESTED in x or "state1" in x) for x in states.values()
        )
    others = {"amsgrad", "foreach", "maximize"}  # every other library saves one of these
    return any(isinstance(x, Mapping) and "betas" in x and others.isdisjoint(x) for x in groups)


def as_betas(ours: Algorithm, group: Mapping[str, Any]) -> dict[str, tuple[float, ...]]:
    """The reverse of `from_betas`. It is empty where torch has "betas" too."""
    algorithm = _algorithm(ours)
    if algorithm.betas is None:
        return {}
    return {"betas": tuple(group[name] for name in algorithm.betas) or (0.0, 0.0)}


def from_betas(ours: Algorithm, betas: Sequence[float]) -> dict[str, float]:
    """The hyperparameters that bitsandbytes keeps as "betas", under torch's names."""
    return dict(zip(_algorithm(ours).betas or (), betas, strict=False))


def read_group(view: OptimizerView, saved: Mapping[str, Any]) -> dict[str, Any]:
    algorithm, betas, eps = _algorithm(view.algorithm), saved.get("betas"), saved.get("eps")
    numbers: list[Any] = (
        [*betas, eps] if isinstance(betas, list | tuple) and len(betas) > 1 else [None]
    )
    if not all(isinstance(x, int | float) for x in numbers):
        raise ValueError("its 'betas' or 'eps' are not numbers")
    if not algorithm.could_be(numbers[:-1], numbers[-1]):
        raise ValueError(
            f"with betas={betas} and eps={eps}, it is of another of bitsandbytes' optimizers than "
            f"{view.name}; load it into the optimizer that saved it"
        )
    unused = {"betas", "eps", "alpha", "t_alpha", "t_beta3"} - view.defaults.keys()
    group = {key: value for key, value in saved.items() if key not in unused}
    group |= from_betas(view.algorithm, numbers[:-1]) | dict(algorithm.ran_with)
    return group | as_betas(view.algorithm, group) if "betas" in group else group


def read_state(view: OptimizerView, saved: Any, param: torch.Tensor) -> dict[str, Any]:
    """One parameter's state under torch's keys, with a wrapper's own keys left as they are."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get(_NESTED, {}), Mapping):
        raise ValueError("its state is not a dictionary")
    foreign = {key: value for key, value in saved.items() if key not in _OWN_KEYS}
    if len(foreign) == len(saved):  # bitsandbytes has not stepped this parameter yet
        return foreign
    algorithm, saved = _algorithm(view.algorithm), {**saved, **saved.get(_NESTED, {})}
    if ("state2" in saved) != bool(algorithm.second):
        raise ValueError(
            f"it {'lacks' if algorithm.second else 'has'} 'state2'; is it another optimizer's?"
        )
    if "unorm_vec" in saved and "max_unorm" not in view.defaults:
        raise ValueError(f"it is of a run with max_unorm; {_CAPPED}")
    first = _decoded(saved, 1, len(algorithm.first), param)
    state = dict(zip(algorithm.first, first, strict=True))
    if algorithm.second:
        [state[algorithm.second]] = _decoded(saved, 2, 1, param)
    if clashes := sorted(state.keys() & foreign.keys()):
        raise ValueError(f"it has {clashes[0]!r} beside bitsandbytes' own state for that")
    return {"step": saved.get("step"), **state, **foreign}


def _algorithm(ours: Algorithm) -> _Algorithm:
    if ours.name_in_bitsandbytes is None:
        raise ValueError(f"bitsandbytes saved it, and has no {type(ours).__name__}; {_CAPPED}")
    return _ALGORITHMS[ours.name_in_bitsandbytes]


def _decoded(
    saved: Mapping[str, Any], n: int, count: int, param: torch.Tensor
) -> list[torch.Tensor]:
    """The `count` slots that lie one after the other in "state<n>"."""
    stored, shape = dense_tensor(saved, f"state{n}"), param.shape
    if stored.shape != (expected := (count, *shape) if count > 1 else tuple(shape)):
        raise ValueError(f"'state{n}' has shape {tuple(stored.shape)}, not {expected}")
    if not stored.is_contiguous():
        # Such state has its weight's strides, which only its CPU kernels follow.
        on_cpu = stored.is_cpu and param.is_cpu
        warnings.warn(
            "bitsandbytes orders the state of a channels_last or transposed weight differently on "
            f"the CPU and on a GPU; this takes it to be from {'the CPU' if on_cpu else 'a GPU'}",
            stacklevel=2,
        )
        if not on_cpu:
            by_stride = sorted(range(stored.dim()), key=stored.stride, reverse=True)
            stored = stored.permute(by_stride).reshape(stored.shape)
    slots = list(stored) if count > 1 else [stored]
    if stored.dtype != torch.uint8:
        if f"qmap{n}" in saved:
            raise ValueError(f"the codes in 'state{n}' have dtype {stored.dtype}, not torch.uint8")
        return slots
    if f"max{n}" in saved:
        raise ValueError(
            "it was saved with block_wise=False, which lowbit does not read; resume it with "
            "bitsandbytes, or load only the model"
        )
    levels, scales = dense_tensor(saved, f"qmap{n}"), dense_tensor(saved, f"absmax{n}")
    fitting = (x for x in _BLOCK_SIZES if count * ceil_div(shape.numel(), x) == scales.numel())
    if (size := next(fitting, None)) is None:
        raise ValueError(f"its {scales.numel()} scales fit no block size of {_BLOCK_SIZES}")
    scales_by_slot = list(scales.reshape(count, -1))
    if count == 2 and shape.numel() % size:
        scales_by_slot[1] = _slow_momentum_scales(scales.flatten(), dense_tensor(saved, "absmax2"))
    return [
        decode_blocks(codes.flatten(), levels, own, size, 256).view(shape)
        for codes, own in zip(slots, scales_by_slot, strict=True)
    ]


def _slow_momentum_scales(scales: torch.Tensor, second_moment_scales: torch.Tensor) -> torch.Tensor:
    """AdEMAMix's, out of the scales of both momenta, for a tensor whose last block is short.

    The CPU kernel keeps them in the second half. The GPU kernels round the number of blocks down,
    so they start one place earlier and leave the last place at zero. A file does not say which
    kernel wrote it, and a block that never had a gradient has a zero scale too. So the right
    reading is the one that gives a slow momentum to the blocks that have a second moment.
    """
    blocks = len(scales) // 2
    from_cpu, from_gpu = scales[blocks:], scales[blocks - 1 : -1]
    if scales[-1] != 0 or second_moment_scales.shape != (blocks,):
        return from_cpu
    had_gradient = second_moment_scales.to(scales.device) > 0
    missing_if_cpu = (had_gradient & (from_cpu == 0)).sum()
    # On a GPU the first scale shares its place with the fast momentum's last, so it is no clue.
    missing_if_gpu = (had_gradient & (from_gpu == 0))[1:].sum()
    return from_gpu if missing_if_gpu < missing_if_cpu else from_cpu


def decode_blocks(
    codes: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, size: int, level_count: int
) -> torch.Tensor:
    """Flat codes that index a table, in blocks that cross rows. torchao stores state so too."""
    if levels.shape != (level_count,) or not levels.is_floating_point():
        raise ValueError(f"its table of levels is not {level_count} floats")
    if not (levels.abs() <= 1).all() or not scales.is_floating_point() or (scales < 0).any():
        raise ValueError("its levels or scales hold impossible values")
    padded = torch.nn.functional.pad(codes, (0, len(scales) * size - len(codes)))
    values = levels.to(codes.device, torch.float32)[padded.int()].view(-1, size)
    return values.mul_(scales.to(codes.device)[:, None]).view(-1)[: len(codes)]


def dense_tensor(saved: Mapping[str, Any], key: str) -> torch.Tensor:
    found = saved.get(key)
    if type(found) is not torch.Tensor or found.is_meta or found.layout is not torch.strided:
        raise ValueError(f"its state lacks the tensor {key!r}")
    return found

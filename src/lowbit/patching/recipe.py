"""What a patch does for a recipe, beside replacing optimizers.

It gives the model 8-bit weights at the first constructor that gets it: Trainer's, DDP's, FSDP2's
or the optimizer's. By then a program has resized its embeddings and added its adapters. It also
refuses the settings of other libraries under which stepping in backward cannot work.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn
from weakref import WeakSet

from torch import Tensor, nn

from lowbit import text, weights
from lowbit.frameworks import accelerate, lightning, transformers
from lowbit.gradients.in_backward import refuse
from lowbit.integrations.transformers import QUANTIZE_WEIGHTS, check_takes_int8
from lowbit.memory import own_usage
from lowbit.optim.base import Optimizer
from lowbit.patching.methods import watching_attribute, wrapping
from lowbit.patching.models import KnownModules, trained_part_of
from lowbit.sharding.dtensors import is_dtensor, local
from lowbit.state.int8.tensor import Int8Weight, is_int8
from lowbit.weights import selection

#: By its module, each class whose calls a recipe has to hear of.
CLASSES = {
    "transformers.trainer": "Trainer",
    "accelerate.accelerator": "Accelerator",
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "torch.nn.parallel.distributed": "DistributedDataParallel",
    # `fully_shard` itself may have been imported by name. It sets up one of these.
    "torch.distributed.fsdp._fully_shard._fsdp_state": "FSDPState",
}


class Recipe:
    """Follows the options `quantize_weights` and `gradients` through a program.

    Args:
        options: the patch's.
        undoing: it takes back all that is changed in other libraries.
    """

    def __init__(self, options: Mapping[str, Any], undoing: ExitStack) -> None:
        self._quantizes, self._mode = options.get(QUANTIZE_WEIGHTS), options.get("gradients")
        self._undoing, self._modules = undoing, KnownModules()
        self._followed: set[type] = set()
        self._converted: WeakSet[nn.Module] = WeakSet()
        self._has_buckets = False
        if self._quantizes:
            undoing.enter_context(self._modules.recording())

    def follow(self, module: str) -> None:
        """Wrap the methods of that module's class, if the module has defined it by now."""
        kind = getattr(sys.modules.get(module), CLASSES[module], None)
        if kind is None or kind in self._followed or not (self._quantizes or self._mode):
            return
        self._followed.add(kind)
        wrappers: dict[str, Callable[..., Any]] = {}
        if module.startswith("transformers"):
            wrappers = {"__init__": self._build_trainer, "call_model_init": self._init_model}
            if self._quantizes:  # TRL's trainers set it before they move it to the device
                self._undoing.enter_context(watching_attribute(kind, "ref_model", self._convert))
                self._undoing.enter_context(
                    wrapping(kind, "create_optimizer", _with_null_addresses)
                )
        elif module.startswith("torch.distributed.fsdp"):
            wrappers = {"init": self._shard} if self._quantizes else {}
        elif module.startswith("torch"):
            wrappers = {"__init__": self._build_ddp}
        elif self._mode == "backward" and module.startswith("accelerate"):
            wrappers = {"prepare_optimizer": _checking(accelerate.check_suits_backward)}
        elif self._mode == "backward":
            wrappers = {"fit": _checking(lightning.check_suits_backward)}
        for name, wrapper in wrappers.items():
            self._undoing.enter_context(wrapping(kind, name, wrapper))

    def _build_trainer(self, init: Any, trainer: Any, /, *others: Any, **named: Any) -> None:
        given = inspect.signature(init).bind(trainer, *others, **named).arguments
        if self._quantizes and (args := given.get("args")):
            if args.deepspeed:
                _refuse_int8("DeepSpeed cannot shard them", "use DDP or FSDP2")
            if self._mode == "backward":
                transformers.check_arguments_suit_backward(args)
        self._convert(given.get("model"))
        init(trainer, *others, **named)
        if self._quantizes and (name := transformers.unsuited_sharder(trainer)):
            _refuse_int8(f"{name} cannot shard them", "use DDP or FSDP2")
        if self._mode:
            trainer.add_callback(transformers.mode_callback())

    def _init_model(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._convert(model := method(*args, **kwargs))
        return model

    def _build_ddp(self, init: Any, ddp: Any, /, module: Any, *args: Any, **kwargs: Any) -> None:
        if self._mode == "backward":
            refuse("DistributedDataParallel")
        self._convert(module)
        init(ddp, module, *args, **kwargs)
        self._has_buckets = True

    def _shard(self, init: Any, state: Any, /, modules: Any, *args: Any, **kwargs: Any) -> None:
        """The first block that is sharded has its whole model converted."""
        for module in modules:
            for model in self._modules.models_around(module):
                self._convert(model)
        init(state, modules, *args, **kwargs)

    def _convert(self, model: object) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        if self._quantizes and isinstance(model, nn.Module):
            weights.quantize_unseen(model := trained_part_of(model))
            self._converted.add(model)

    def convert_model_of(self, trial: Optimizer) -> None:
        """Call this before an optimizer is built, with one that has the same arguments."""
        if not self._quantizes:
            return
        trained = [x for x in trial.current_view().params() if x.requires_grad]
        if any(selection.is_sharded(x) and not is_dtensor(x) for x in trained):
            _refuse_int8("FSDP1 or DeepSpeed has sharded this model", "use DDP or FSDP2")
        models, matrices = self._modules.models_of(trained), _matrices(trained)
        known = (model.parameters() for model in (*models, *self._converted))
        if unknown := matrices.difference(*known):
            cause = f"a parameter of shape {tuple(unknown.pop().shape)} is in no known module"
            _refuse_int8(cause, "put it in a module that is built under the patch")
        if matrices:
            try:
                check_takes_int8(trial)
            except ValueError as error:
                _refuse_int8(str(error), "change that")
        for model in models:
            self._convert(model)

    def before_first_step(self, optimizer: Optimizer) -> None:
        """One that was unpickled, or built from our own class, has not been seen before."""
        if not self._converted:
            self.convert_model_of(optimizer)

    def check_can_stay(self, params: Iterable[Tensor], label: str, reason: str) -> None:
        """Another library's optimizer would round 8-bit weights with no error feedback."""
        if self._quantizes and _matrices(x for x in params if x.requires_grad):
            remedy = "leave out --factored" if "'factored'" in reason else "change that"
            _refuse_int8(f"{label} cannot be replaced: {reason}", remedy)

    def summary(self, optimizer: Optimizer) -> str:
        """The bytes that this run holds for each parameter."""
        trained = {x for x in optimizer.current_view().params() if x.requires_grad}
        count, usage = sum(local(x).numel() for x in trained), own_usage(optimizer)
        if not count:
            return "the optimizer has no parameter to train on this rank"
        forms: Counter[str] = Counter()
        for param in trained:
            dtype = str(param.dtype).removeprefix("torch.")
            forms[f"8 bits, computing in {dtype}" if is_int8(param) else dtype] += param.numel()
        form = max(forms, key=forms.__getitem__)
        line = (
            f"{count:,} trained parameters take {usage.total / count:.2f} bytes each: "
            f"{usage.weights / count:.2f} for weights ({form}), {usage.gradients / count:.2f} for "
            f"gradients and {usage.state / count:.2f} for state"
        )
        if frozen := {x for y in self._converted for x in y.parameters() if not x.requires_grad}:
            line += f". Frozen weights take {text.size(sum(map(weights.stored_bytes, frozen)))}"
        if self._has_buckets:
            line += ". DDP's buckets hold a float copy of the gradients"
        return line


def _checking(check: Callable[[Any], None]) -> Callable[..., Any]:
    """A wrapper that first gives the instance to `check`."""

    def wrapper(method: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(instance)
        return method(instance, *args, **kwargs)

    return wrapper


def _with_null_addresses(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With an optimizer of bitsandbytes, Trainer asks for each embedding's address, for its log."""
    with wrapping(Int8Weight, "data_ptr", lambda *_: 0):
        return method(*args, **kwargs)


def _matrices(params: Iterable[Tensor]) -> set[Tensor]:
    """Those that have 8 bits, or may get them."""
    return {x for x in params if not selection.why_unsuited(x)}


def _refuse_int8(cause: str, remedy: str) -> NoReturn:
    raise RuntimeError(
        f"lowbit cannot train 8-bit weights here, since {cause}; {remedy}, or leave out "
        "--quantize-weights (quantize_weights=True)"
    )

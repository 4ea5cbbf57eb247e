"""Finding the model that an optimizer trains, which is given only its parameters."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from lowbit.patching.methods import wrapping


class KnownModules:
    """The modules that have been built, copied or unpickled while it was recording."""

    def __init__(self) -> None:
        self._by_id: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """torch's own hook for new parameters would miss the copies."""

        def record(method: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            method(module, *args, **kwargs)
            self._by_id[id(module)] = module

        with wrapping(nn.Module, "__init__", record), wrapping(nn.Module, "__setstate__", record):
            yield

    def models_of(self, params: Collection[Tensor]) -> list[nn.Module]:
        """The smallest modules that hold those parameters, or the transformers models around them.

        A larger module may also hold an average of the weights, which 8 bits would spoil.
        """
        wanted = set(params)
        roots = self._roots_with(wanted)
        return [_smallest_with(wanted.intersection(root.parameters()), root) for root in roots]

    def models_around(self, part: nn.Module) -> list[nn.Module]:
        """The outermost modules that hold that part, unless they train nothing."""
        roots = self._roots_with(set(part.parameters())) or [part]
        return [root for root in roots if any(x.requires_grad for x in root.parameters())]

    def _roots_with(self, params: set[Tensor]) -> list[nn.Module]:
        known = list(self._by_id.values())
        inner = {id(child) for module in known for child in module.children()}
        return [x for x in known if id(x) not in inner and not params.isdisjoint(x.parameters())]


def trained_part_of(model: nn.Module) -> nn.Module:
    """The same for a model that is given: all of it if it is frozen, as a reference model is."""
    trained: set[Tensor] = {param for param in model.parameters() if param.requires_grad}
    return _smallest_with(trained, model) if trained else model


def _smallest_with(params: set[Tensor], module: nn.Module) -> nn.Module:
    """With adapters, the parts of a transformers model that have none belong to it all the same."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        return module
    child = next((x for x in module.children() if params.issubset(x.parameters())), None)
    if child is None or _is_tied_to_rest(child, module):
        return module
    return _smallest_with(params, child)


def _is_tied_to_rest(part: nn.Module, whole: nn.Module) -> bool:
    """As an embedding is to a head beside it, which has to save, load and move 8 bits too."""
    inside, params = set(map(id, part.modules())), set(part.parameters())
    rest = (x for x in whole.modules() if id(x) not in inside)
    return any(not params.isdisjoint(x.parameters(recurse=False)) for x in rest)

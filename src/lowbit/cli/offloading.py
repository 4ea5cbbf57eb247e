"""How the two ways to offload divide a step's memory between the device and the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from lowbit.backends import staging
from lowbit.memory import Recipe, Usage

#: The optimizer's option, and the function.
OFFLOAD, OFFLOAD_MODEL = WAYS = "offload", "offload_model"
#: Blocks that are allowed for on the device, as weights and likewise as gradients: the one that
#: computes, and the copies that FSDP2 makes on the way in and out.
_BLOCKS_IN_FLIGHT = 3


class Split(NamedTuple):
    """The bytes at the device's peak, and those that the host holds."""

    device: int
    host: int


def with_offload(moments: Sequence[Mapping[str, int]], usage: Usage, recipe: Recipe) -> Split:
    """The state is on the host, and so are one-byte sums. `moments` have the items of a `Peak`."""
    has_sums = recipe.mode == "quantize_gradients"
    moved = ("state", "gradients") if has_sums else ("state",)
    host = sum(getattr(usage, item) for item in moved)
    peak = max(sum(size for item, size in x.items() if item not in moved) for x in moments)
    return Split(peak + min(staging.BUFFERS * staging.BATCH_BYTES, host), host)


def with_offload_model(
    moments: Sequence[Mapping[str, int]],
    usage: Usage,
    recipe: Recipe,
    shares: Mapping[str, Usage],
    model: nn.Module,
    blocks: Sequence[set[nn.Parameter]],
) -> Split:
    """All that the recipe holds is on the host. `blocks` has each one's parameters.

    What is in no block, such as the embeddings, stays on the device for a whole pass. Its gradients
    are copied once before they leave.
    """
    stored = {param: shares[name].weights for name, param in model.named_parameters()}

    def sizes(params: set[nn.Parameter]) -> tuple[int, int]:
        trained = sum(param.numel() for param in params if param.requires_grad)
        return sum(map(stored.__getitem__, params)), trained * recipe.dtype.itemsize

    weights, gradients = sizes(set(stored).difference(*blocks))
    largest = max(map(sizes, blocks), key=sum)
    of_params = weights + 2 * gradients + min(_BLOCKS_IN_FLIGHT, len(blocks)) * sum(largest)
    # A moment's weights include the panel that is decoded just then.
    passing = (sum(x.values()) - usage.weights - x["gradients"] - x["state"] for x in moments)
    arriving = max(gradients, largest[1]) if recipe.mode else 0
    return Split(of_params + max(passing), usage.total + arriving)

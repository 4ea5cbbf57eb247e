"""Finding our optimizer in what a user passes, which a framework may have wrapped."""

from lowbit.frameworks.wrappers import unwrapped
from lowbit.optim.base import Optimizer


def lowbit_optimizer_in(given: object, caller: str, only_transparent: bool = False) -> Optimizer:
    """Raises, in the name of `caller`, if there is none. `only_transparent` is `unwrapped`'s."""
    optimizer = unwrapped(given, only_transparent)
    if not isinstance(optimizer, Optimizer):
        found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise TypeError(
            f"{caller} takes a lowbit optimizer, not a {found}; build it with lowbit.AdamW or "
            "another of our classes"
        )
    return optimizer

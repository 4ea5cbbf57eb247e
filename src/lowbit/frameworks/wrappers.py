"""Finding the optimizer inside another library's wrapper."""

#: The wrappers that hand each step on without reading a gradient.
_TRANSPARENT_WRAPPERS = ("AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer")


def unwrapped(optimizer: object, only_transparent: bool = False) -> object:
    """The optimizer inside the wrappers of Accelerate, Lightning, DeepSpeed, ZeRO and the like.

    With `only_transparent`, it stops at any wrapper that may work on the gradients.
    """
    while not only_transparent or _is_transparent(optimizer):
        inner = (getattr(optimizer, name, None) for name in ("optimizer", "optim"))
        found = next((x for x in inner if hasattr(x, "param_groups")), optimizer)
        if found is optimizer:
            break
        optimizer = found
    return optimizer


def _is_transparent(wrapper: object) -> bool:
    return any(kind.__name__ in _TRANSPARENT_WRAPPERS for kind in type(wrapper).__mro__)

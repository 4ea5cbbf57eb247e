"""What the tests of frozen files must know of changes since the releases."""


def unlimited_elements(group, dense_state, gradient, movement):
    """A mask of those whose recorded step today's code must repeat.

    Version 0.2 limited factored AdamW's early steps to lr. The gradient is limited instead now, to
    no less than the root of its second moment. Most elements meet neither limit.
    """
    if not group.get("factored"):
        return ...
    root = (dense_state["exp_avg_sq"] / (1 - group["betas"][1] ** dense_state["step"])).sqrt()
    mask = (gradient.abs() < root) & (movement.abs() < 0.99 * group["lr"])
    assert mask.float().mean() > 0.5
    return mask

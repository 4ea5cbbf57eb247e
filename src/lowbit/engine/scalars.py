"""The values of a rule's scalars in one step."""

from lowbit.backends.jobs import Scalars
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.plan import Plan
from lowbit.engine.rule import IS_NEW


def scalars_for(
    todo: ParamsToStep, plan: Plan, group_index: int, step: int, has_new_slot: bool
) -> Scalars:
    """The optimizer is asked once for each set, however many parameters share it."""
    scalars: Scalars | None = todo.known_scalars.get(key := (group_index, step, has_new_slot))
    if scalars is None:
        own = todo.view.algorithm.scalars(todo.groups[group_index], step)
        scalars = todo.known_scalars[key] = {**own, IS_NEW: float(has_new_slot)}
    if not scalars.keys() >= plan.needed_scalars:
        raise TypeError(
            f"{todo.view.name}.scalars gives no {min(plan.needed_scalars - scalars.keys())!r}; "
            "return a value for every scalar that the rule uses"
        )
    return scalars

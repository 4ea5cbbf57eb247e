"""The keyword arguments that every optimizer takes, as a type for annotations."""

from lowbit.state.options import Options

__all__ = ["Options"]

"""Glue for training frameworks. Nothing here imports one."""

from lowbit.integrations import transformers

__all__ = ["transformers"]

"""Glue for training frameworks. None of them is imported until it is used."""

from lowbit.integrations import timm, transformers

__all__ = ["timm", "transformers"]

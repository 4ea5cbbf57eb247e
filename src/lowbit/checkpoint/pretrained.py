"""The files that `save_pretrained` writes: safetensors, the index of their shards, and a config."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from lowbit.checkpoint import files

SAFETENSORS = ".safetensors"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def read_if_it_holds_bytes(path: Path) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    """The tensors and the metadata of a safetensors file. Raises OSError, or ValueError if unfit.

    A file without a uint8 tensor gives none, and needs no safetensors package.
    """
    files.check_readable(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER or b'"U8"' not in file.read(length):
            return {}, None
    try:
        import safetensors.torch
    except ImportError:
        raise ValueError("it may hold 8-bit weights: pip install safetensors numpy") from None
    try:
        with safetensors.safe_open(path, "pt") as opened:
            return safetensors.torch.load_file(path), opened.metadata()
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short or damaged: {error}") from None


def write(
    tensors: dict[str, Tensor], metadata: dict[str, str] | None, path: Path, source: Path
) -> None:
    """Save as safetensors. See `files.new_file`."""
    import safetensors.torch

    with files.new_file(path, source) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(0, str(error)) from None


def dtype_beside(path: Path) -> torch.dtype | None:
    """The model's dtype, if there is a config.json in the file's folder that names it."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        files.check_readable(config_path := path.with_name("config.json"))
        config = json.loads(config_path.read_bytes())
        return _DTYPES.get(config.get("dtype") or config.get("torch_dtype"))
    return None


def is_index(path: Path) -> bool:
    """A variant's is named as in model.safetensors.index.fp16.json."""
    return path.is_file() and path.suffix == ".json" and ".index" in path.suffixes


def updated_index(path: Path, growth: Mapping[Path, int]) -> str | None:
    """Its text once the shards have grown by so many bytes, or None if it needs no change."""
    with suppress(ValueError, LookupError, AttributeError, TypeError):  # it is some other index
        index = json.loads(path.read_bytes())
        shards = {path.parent / name for name in index["weight_map"].values()}
        if more := sum(growth.get(shard, 0) for shard in shards):
            index["metadata"]["total_size"] += more
            return json.dumps(index, indent=2) + "\n"
    return None

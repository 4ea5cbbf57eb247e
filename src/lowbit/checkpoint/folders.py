"""Reading and writing checkpoints that are folders: distributed ones, and trainers'."""

import io
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint.files import scratch_beside
from lowbit.state.options import pin

_METADATA = ".metadata"
#: What torch's own `.metadata` is made of. Unpickling anything else could run a stranger's code.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))},
    **{module: {"PosixPath", "WindowsPath"} for module in ("pathlib", "pathlib._local")},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise ValueError(f"its {_METADATA} holds a {module}.{name}, which is not loaded")
        return super().find_class(module, name)


def is_distributed(folder: Path) -> bool:
    """Has `torch.distributed.checkpoint` written it?"""
    return (folder / _METADATA).is_file()


def read_distributed(folder: Path) -> dict[str, Any]:
    """All of it, nested as it was saved, in whole tensors. Raises ValueError if it is unfit.

    It runs no code from the files. A vector that was saved in shards is pinned, since a sharded
    vector keeps 32-bit state.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    class Planner(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
            flat[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=True)

    try:
        with (folder / _METADATA).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        flat = {key: _room_for(entry) for key, entry in metadata.state_dict_metadata.items()}
        with _in_one_process():
            planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
            dcp.load(dict(flat), storage_reader=Reader(folder), planner=planner)
        return unflatten_state_dict(flat, metadata.planner_data) if metadata.planner_data else flat
    except (Exception, dcp.CheckpointException) as error:  # damage can fail in any way at all
        cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise ValueError(f"its distributed checkpoint cannot be read: {reason}") from None


def _room_for(entry: Any) -> torch.Tensor | None:
    if not hasattr(entry, "size"):
        return None
    tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
    if tensor.dim() == 1 and len(entry.chunks) > 1:
        pin(tensor)
    return tensor


def write_distributed(contents: dict[str, Any], folder: Path) -> None:
    """It loads on any number of ranks. Raises OSError."""
    import torch.distributed.checkpoint as dcp

    try:
        with _in_one_process():
            dcp.save(contents, storage_writer=dcp.FileSystemWriter(folder))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(0, str(cause).partition("\n")[0]) from None


@contextmanager
def _in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def is_distributed_part(path: Path) -> bool:
    return is_distributed(path.parent) and (path.name == _METADATA or path.suffix == ".distcp")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes that name only once it is complete. Raises OSError."""
    if os.path.lexists(path):
        raise OSError(0, "it exists already, and a folder is never replaced")
    scratch = scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

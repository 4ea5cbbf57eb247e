"""Reading and writing checkpoints that are folders: distributed ones, and trainers'."""

import io
import os
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch

from lowbit.checkpoint import files
from lowbit.state.options import pin

_METADATA = ".metadata"
#: With `use_collectives=False`, each rank writes one of these in its place.
_METADATA_OF_RANK = re.compile(r"__\d+\.metadata")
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
        if name.endswith("Path"):  # where it was saved, perhaps on a system with other paths
            return PurePath
        return super().find_class(module, name)


def is_distributed(folder: Path) -> bool:
    """Has `torch.distributed.checkpoint` written it?"""
    return (folder / _METADATA).is_file()


def check_not_saved_rank_by_rank(folder: Path) -> None:
    """Raise ValueError if it has an optimizer in a checkpoint of which each rank wrote its own.

    Ranks may then hold different values under one key, which one checkpoint cannot.
    """
    for path in () if is_distributed(folder) else folder.iterdir():
        if _METADATA_OF_RANK.fullmatch(path.name):
            with _reading_distributed():
                keys = list(_read_metadata(path).state_dict_metadata)
            if any("param_groups" in key for key in keys):
                raise ValueError(
                    "it was saved with use_collectives=False, so each rank has a checkpoint of its "
                    "own; load it in its program, and save it again without that argument"
                )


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

    with _reading_distributed():
        metadata = _read_metadata(folder / _METADATA)
        flat = {key: _room_for(entry) for key, entry in metadata.state_dict_metadata.items()}
        with _in_one_process(), files.admitting_plain_values():
            planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
            dcp.load(dict(flat), storage_reader=Reader(folder), planner=planner)
        return unflatten_state_dict(flat, metadata.planner_data) if metadata.planner_data else flat


def _read_metadata(path: Path) -> Any:
    with path.open("rb") as file:
        return _MetadataUnpickler(file).load()


@contextmanager
def _reading_distributed() -> Iterator[None]:
    import torch.distributed.checkpoint as dcp

    try:
        yield
    except (Exception, dcp.CheckpointException) as error:  # damage can fail in any way at all
        cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
        first_line = str(cause).strip().partition("\n")[0]
        reason = files.unloadable_class(cause) or first_line or type(cause).__name__
        raise ValueError(f"its distributed checkpoint cannot be read: {reason}") from None


def _room_for(entry: Any) -> torch.Tensor | None:
    if not hasattr(entry, "size"):
        return None
    tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
    if tensor.dim() == 1 and len(entry.chunks) > 1:
        pin(tensor)
    return tensor


def write_distributed(contents: dict[str, Any], folder: Path, source: Path) -> None:
    """Fill an empty folder, with the permissions of the checkpoint in `source`. Raises OSError.

    It loads on any number of ranks.
    """
    import torch.distributed.checkpoint as dcp

    try:
        with _in_one_process():
            dcp.save(contents, storage_writer=dcp.FileSystemWriter(folder))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(0, str(cause).partition("\n")[0]) from None
    parts = filter(is_distributed_part, source.iterdir())
    most_private = min(parts, key=lambda part: part.stat().st_mode & 0o077)
    for path in folder.iterdir():
        files.copy_permissions(most_private, path)


@contextmanager
def _in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def is_distributed_part(path: Path) -> bool:
    return is_distributed(path.parent) and (path.name == _METADATA or path.suffix == ".distcp")


def paths_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The folder, and then all that is in it. Links are followed, unless they lead nowhere.

    Raises OSError, with the file's name, for what cannot be copied.
    """
    real = Path(os.path.realpath(folder))
    if any(outer.is_relative_to(real) for outer in above):
        reason = "it is a link to a folder that holds it, so a copy would never end; remove it"
        raise OSError(0, reason, os.fspath(folder))
    yield folder
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from paths_in(path, (*above, real))
        else:
            if path.exists():
                files.check_readable(path)
            yield path


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Where to make a folder, which gets that name only once it is complete. Raises OSError."""
    if os.path.lexists(path):
        raise OSError(0, "it exists already, and a folder is never replaced")
    scratch = files.scratch_beside(path)
    try:
        scratch.mkdir(0o700)  # nobody else can read a file before it has its permissions
        yield scratch / "new"
        (scratch / "new").rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

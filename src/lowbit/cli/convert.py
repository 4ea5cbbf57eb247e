"""`lowbit convert`: shrink or expand the optimizers in a checkpoint file."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from lowbit import conversion, text
from lowbit.checkpoint import files
from lowbit.cli.errors import UserError
from lowbit.cli.flags import AsJson
from lowbit.state.options import DEFAULTS, Options, check


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A file of torch.save.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write.")],
    bits: Annotated[
        int | None, typer.Option(help="To shrink to: 4, 8 (the default) or 16.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Shrink a torch optimizer's checkpoint, or expand one of lowbit's for torch.optim.

    The optimizer may be anywhere in the file. All else in it is kept.
    """
    options: Options = {} if bits is None else {"bits": bits}
    try:
        check(DEFAULTS | options)
        if os.path.exists(target) and target.samefile(source):
            raise ValueError("the output is the same file, and the input is never overwritten")
        contents, changes = conversion.convert(files.read(source), options)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot convert {str(source)!r}: {reason}") from None
    try:
        files.write(contents, target)
    except OSError as error:
        raise UserError(f"cannot write {str(target)!r}: {error.strerror}") from None

    before, after = source.stat().st_size, target.stat().st_size
    if any(change.dropped_residuals for change in changes):
        print("lowbit: torch.optim has no master_bits, so those are left out", file=sys.stderr)
    if as_json:
        optimizers = [change._asdict() for change in changes]
        print(
            json.dumps(
                {"bytes_before": before, "bytes_after": after, "optimizers": optimizers}, indent=2
            )
        )
        return
    rows = [(f"{x.optimizer} state, {x.direction}", x.bytes_before, x.bytes_after) for x in changes]
    rows.append(("file", before, after))
    print(text.table(("", "before", "after"), [(x, *map(text.size, sizes)) for x, *sizes in rows]))

"""`lowbit run` on Windows, where a program cannot take a process over, and so runs as a child."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from lowbit.cli.errors import UserError

_BATCH_FILES = (".bat", ".cmd")
#: cmd.exe runs a batch file, and reads these as its own syntax. A batch file may have it read an
#: argument again, so no quoting is safe.
_SYNTAX_IN_PATHS = r'"%!^&|<>\r\n'
_SYNTAX_IN_ARGUMENTS = _SYNTAX_IN_PATHS + "()"


def which(name: str) -> str | None:
    """The command's file, if Windows can start it. `shutil.which` also finds scripts and data."""
    path = os.path.abspath(shutil.which(name) or "")  # without dots and spaces at its end
    is_program = os.path.isfile(path) and path.lower().endswith((".exe", ".com", *_BATCH_FILES))
    return path if is_program else None


def run_to_its_end(command: list[str], environment: dict[str, str]) -> int:
    """The program's exit code, as `sys.exit` takes it. Raises OSError if it cannot start."""
    _check_that_arguments_stay_text(command)
    with (
        _leaving_interrupts_to_the_child(),
        subprocess.Popen(command, env=environment, close_fds=False) as child,
    ):
        _end_with_this_process(child.pid)
        return ctypes.c_int32(child.wait()).value  # the code of a crash has its top bit set


def _check_that_arguments_stay_text(command: list[str]) -> None:
    path, *arguments = command
    if not path.lower().endswith(_BATCH_FILES):
        return
    for word, syntax in [(path, _SYNTAX_IN_PATHS), *((x, _SYNTAX_IN_ARGUMENTS) for x in arguments)]:
        if found := re.search(f"[{syntax}]", word):
            raise UserError(
                f"cannot run {path!r}: it is a batch file, so cmd.exe would act on the "
                f"{found[0]!r} in {word!r}; run the program that it starts instead"
            )


@contextmanager
def _leaving_interrupts_to_the_child() -> Iterator[None]:
    """Ctrl-C and Ctrl-Break reach every process of a console, and the child may want to save."""
    interrupts = [signal.Signals[name] for name in ("SIGINT", "SIGBREAK")]
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in interrupts}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, as 64-bit Windows has it."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("others", ctypes.c_uint32 * 31),
    )


_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_PROCESS_SET_QUOTA, _PROCESS_TERMINATE = 0x100, 0x1


def _end_with_this_process(pid: int) -> None:
    """Whoever terminates `lowbit run` means the program. What that has started is left alone.

    Windows ends a job when its last handle closes, and ours stays open until we exit.
    """
    kernel = ctypes.CDLL("kernel32.dll")
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    kernel.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    process = kernel.OpenProcess(_PROCESS_SET_QUOTA | _PROCESS_TERMINATE, False, pid)
    # This fails if the program has ended already, and then nothing is left to do.
    kernel.AssignProcessToJobObject(job, ctypes.c_void_p(process))

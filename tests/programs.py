"""Running whole programs, with and without `lowbit run`."""

import os
import subprocess
import sys
import textwrap

from table import HANG_SECONDS

LOWBIT = (sys.executable, "-m", "lowbit")


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def run(*command, folder, expected_code=0, **environment):
    """Its output, and the lines that lowbit has printed."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"} | environment,
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert done.returncode == expected_code, done.stderr
    return done.stdout, [x for x in done.stderr.splitlines() if x.startswith("lowbit:")]

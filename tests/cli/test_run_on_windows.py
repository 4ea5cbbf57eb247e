"""What `lowbit run` has to do for itself on Windows, where it stays the program's parent."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
from programs import LOWBIT, write
from table import HANG_SECONDS

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="tests Windows' processes")


def started(folder, source):
    """In a console of its own, so that its Ctrl-C does not reach the tests."""
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a service may start us without it
    return subprocess.Popen(
        [*LOWBIT, "run", write(folder / "program.py", source)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )


def test_ctrl_c_reaches_the_program_which_may_take_its_time(tmp_path):
    source = """
        import ctypes, signal, sys, time
        try:
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(1)  # subprocess.run gives a child a quarter of that
            print("saved", input())
            sys.exit(7)
        """
    process = started(tmp_path, source)
    out, errors = process.communicate("all\n", HANG_SECONDS)
    assert (process.returncode, out) == (7, "saved all\n"), errors
    assert "KeyboardInterrupt" not in errors


def test_the_code_of_a_crash_is_handed_on(tmp_path):
    source = "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)"
    (process := started(tmp_path, source)).communicate(timeout=HANG_SECONDS)
    assert process.returncode == 0xC0000005


def test_terminating_lowbit_ends_the_program(tmp_path):
    source = "import time; print('began', flush=True); time.sleep(60); print('outlived')"
    with started(tmp_path, source) as process:
        assert process.stdout.readline() == "began\n"
        process.terminate()
        assert process.stdout.read() == ""


@pytest.mark.parametrize("name", ["TRAIN.PY", "./train", "train.pyw"])
def test_a_file_that_is_no_program_is_a_script(name, command):
    write(Path(name), "raise SystemExit(7)")
    assert command("run", name)[0] == 7


def test_a_batch_file_gets_plain_arguments_and_gives_its_code(command):
    Path("a b (c)").mkdir()
    write(Path("a b (c)/train.cmd"), "@echo %*>said\n@exit /b 7\n")
    assert command("run", "a b (c)/train.cmd", "a b", "", "--lr=0.5x")[0] == 7
    assert Path("said").read_text() == '"a b" "" --lr=0.5x\n'


@pytest.mark.parametrize("name", ["train", "train.bat", "./TRAIN.BAT", "./train.bat. ."])
@pytest.mark.parametrize("argument", ["&mkdir x", '"', "%PATH%", "!PATH!", ">x", "a\nb", ")"])
def test_an_argument_of_a_batch_file_never_becomes_a_command(name, argument, command, monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=";")
    write(Path("train.bat"), "@mkdir began")
    code, _, errors = command("run", name, argument)
    assert (code, errors.count("\n"), "it is a batch file" in errors) == (1, 1, True)
    assert [path.name for path in Path().iterdir()] == ["train.bat"]

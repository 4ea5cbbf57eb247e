"""`lowbit run`, on real processes."""

import signal
import sys

import pytest
from programs import LOWBIT, run, write
from table import needs_llvm

pytestmark = [needs_llvm, pytest.mark.skipif(sys.platform != "linux", reason="uses its signals")]

REPLACED = "lowbit: torch.optim.AdamW is replaced by lowbit's AdamW, with 4-bit state"


def test_a_program_has_its_own_arguments_main_and_exit_code_and_imports_torch_itself(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.is_customized = True")
    write(
        tmp_path / "a; b.py",
        """
        import sys
        print(__name__, sys.argv, "torch" in sys.modules, sys.is_customized)
        sys.exit(7)
        """,
    )
    arguments = ["a; b.py", "--bits", "x", "--", "--help", "$HOME"]
    path = f"{tmp_path / 'site'}:{':'.join(sys.path)}"
    out, said = run(*LOWBIT, "run", *arguments, folder=tmp_path, expected_code=7, PYTHONPATH=path)
    assert out == f"__main__ {arguments} False True\n"
    assert said == ["lowbit: no optimizer was replaced, since the program built none that we have"]


def test_a_module_and_its_spawned_children_are_patched_and_it_gets_its_signals(tmp_path):
    write(
        tmp_path / "training.py",
        """
        import multiprocessing, os, signal
        from torch.optim import AdamW
        import torch

        def build():
            print(AdamW([torch.zeros(1)]).defaults["bits"], flush=True)

        if __name__ == "__main__":
            build()
            child = multiprocessing.get_context("spawn").Process(target=build)
            child.start(), child.join()
            os.kill(os.getpid(), signal.SIGTERM)
        """,
    )
    command = (*LOWBIT, "run", "--bits", 4, "-m", "training")
    out, said = run(*command, folder=tmp_path, expected_code=-signal.SIGTERM, TMPDIR=str(tmp_path))
    assert (out, said) == ("4\n4\n", [REPLACED] * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "cannot run 'absent.py': there is no such file or command"),
        (["--bits", 5, "x.py"], "bits must be one of"),
        (["--option", "bits", "x.py"], "a setting is NAME=VALUE"),
        (["--option", "colour=red", "x.py"], "'colour' is none of lowbit's options"),
        (["--only", "apex", "x.py"], "lowbit can patch"),
    ],
)
def test_a_mistake_gets_one_line_and_runs_nothing(arguments, message, command):
    code, out, errors = command("run", *arguments)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors

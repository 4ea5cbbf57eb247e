"""`lowbit run`, on real processes."""

import ast
import os
import signal
import sys
from pathlib import Path

import pytest
from programs import LOWBIT, run, write
from table import needs_llvm

from lowbit import patching

pytestmark = [pytest.mark.slow, needs_llvm]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses its signals")

REPLACED = "lowbit: torch.optim.AdamW is replaced by lowbit's AdamW, with 4-bit state"


def test_a_program_has_its_own_arguments_main_and_exit_code_and_imports_torch_itself(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.is_customized = True")
    write(
        tmp_path / "a; b.py",
        """
        import sys
        print(__name__, ascii(sys.argv), "torch" in sys.modules, sys.is_customized)
        sys.exit(7)
        """,
    )
    arguments = [
        "a; b.py",
        "--bits",
        "x",
        "--",
        "--help",
        "$PATH",
        "%PATH%",
        "~",
        "*.py",
        "a b",
        "",
    ]
    arguments += ['say "hi"', "a b\\", '\\"', "x&y", "two\nlines", "日本語"]
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    out, said = run(*LOWBIT, "run", *arguments, folder=tmp_path, expected_code=7, PYTHONPATH=path)
    assert out == f"__main__ {arguments!a} False True\n"
    assert said == ["lowbit: no optimizer was replaced, since the program built none that we have"]


def test_a_launchers_child_is_patched_and_nothing_says_otherwise(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    source = "import torch; print(torch.optim.AdamW([torch.zeros(1)]).defaults['bits'])"
    write(
        tmp_path / "launcher.py",
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {source!r}], check=True)",
    )
    command = (*LOWBIT, "run", "--bits", 4, "-m", "launcher")
    assert run(*command, folder=tmp_path, TMPDIR=str(scratch)) == ("4\n", [REPLACED])
    assert not list(scratch.glob("lowbit-*"))


@on_linux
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


@on_linux
def test_a_command_gets_the_signals_and_variables_that_it_would_without_us(tmp_path):
    script = "yes | head -1; echo ${PIPESTATUS[0]}; trap; echo $TORCHINDUCTOR_CACHE_DIR"
    bare = ("env", "-u", "TORCHINDUCTOR_CACHE_DIR")  # which importing the compiler sets
    out, _ = run(*bare, *LOWBIT, "run", "bash", "-c", script, folder=tmp_path)
    assert out.startswith(f"y\n{128 + signal.SIGPIPE}\n")
    assert out == run(*bare, "bash", "-c", script, folder=tmp_path)[0]  # a job may ignore others


@pytest.fixture(scope="module")
def python_under_run(tmp_path_factory):
    """Runs Python as a child of `lowbit run --only torch --only prodigyopt`, which starts once."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "old").mkdir()
    write(folder / "old" / "torch.py", "")
    command = (*LOWBIT, "run", "--only", "torch", "--only", "prodigyopt", sys.executable, "-c")
    names = ("PYTHONPATH", "LOWBIT_RUN")
    source = f"import os; print(*map(os.getenv, {names}), sep='\\n')"
    values = run(*command, source, folder=folder)[0].splitlines()

    def python(source):
        script = write(folder / "program.py", source)
        environment = dict(zip(names, values, strict=True))
        return run(sys.executable, script, folder=folder, **environment)

    return python


def test_torch_is_imported_when_and_how_the_program_chooses(python_under_run):
    out, _ = python_under_run(
        """
        import importlib.util, os, sys, types

        sys.meta_path.append(types.SimpleNamespace(find_module=lambda name, path=None: None))
        path, sys.path = sys.path, []
        print(importlib.util.find_spec("bitsandbytes"), importlib.util.find_spec("torch"))
        sys.path = path

        spec = importlib.util.find_spec("torch")
        print(spec.loader.is_package("torch"))
        spec.loader = importlib.util.LazyLoader(spec.loader)
        torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(torch)
        print("torch.nn" in sys.modules)

        params = [torch.ones(1)]
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        print(torch.optim.SGD(params).defaults["bits"], bool(torch._dynamo.config.disable))
        """
    )
    assert out.split() == ["None", "None", "True", "False", "8", "True"]


@pytest.mark.parametrize("first", ["prodigyopt", "lowbit"])
def test_a_library_that_imports_torch_for_the_program_is_patched(first, python_under_run):
    pytest.importorskip("prodigyopt")
    out, _ = python_under_run(
        f"""
        import {first}, sys
        import prodigyopt, torch
        print("torch._dynamo" in sys.modules)
        print(type(prodigyopt.Prodigy).__name__, type(torch.optim.SGD).__name__)
        """
    )
    assert out.split() == ["False", "StandIn", "StandIn"]


def test_a_trainer_whose_module_imports_torch_for_the_program_gets_the_modes_callback(tmp_path):
    pytest.importorskip("transformers")
    source = "from transformers.trainer import Trainer; import torch; "
    source += "print(*Trainer(torch.nn.Linear(1, 1)).callback_handler.callback_list.split())"
    command = (*LOWBIT, "run", "--option", "gradients=backward", sys.executable, "-c", source)
    assert run(*command, folder=tmp_path)[0].split().count("LowbitGradientMode") == 1


def test_a_python_that_is_too_old_runs_unpatched_and_says_so(python_under_run):
    out, said = python_under_run(
        """
        import sys
        sys.version_info = (3, 9, 0)
        sys.path.insert(0, "old")
        import torch
        print("lowbit" in sys.modules)
        """
    )
    assert out == "False\n"
    assert said == [f"lowbit: {sys.executable} is older than Python 3.10, and replaces nothing"]


@pytest.mark.parametrize("file", ["startup/sitecustomize.py", "imports.py"])
def test_what_every_child_runs_is_written_for_old_pythons(file):
    tree = ast.parse((Path(patching.__file__).parent / file).read_text(), feature_version=(3, 7))
    assert ast.unparse(tree.body[1]) == "from __future__ import annotations"

import io
import json
import re
from contextlib import redirect_stdout

import pytest
import torch
from table import needs_llvm, run_python

pytest.importorskip("typer")
pytest.importorskip("matplotlib")

from lowbit.cli.text import read_text

pytestmark = needs_llvm

TEXT = "Zwölf Boxkämpfer jagen Viktor quer über den großen Sylter Deich.\n" * 40


def test_compare_prints_each_run_and_saves_a_plot(command, tmp_path):
    code, out, progress = command("compare", "--steps", "3")
    assert code == 0
    rows = re.findall(r"(\d\.\d{4})" + r"\W+(\d+\.\d\d)" * 4, out)
    theirs, ours, smallest = (float(x[0]) for x in rows)
    assert ours == pytest.approx(theirs, abs=0.002)
    assert smallest == pytest.approx(theirs, abs=0.05)  # factored, its first steps are not Adam's
    assert [x[1:] for x in rows] == [
        ("4.00", "4.00", "8.00", "16.00"),
        ("4.00", "4.00", "2.05", "10.05"),
        ("1.02", "0.00", "1.04", "2.06"),
    ]
    assert "step 3" in progress
    assert re.search(r"size of a real model.*\n\d+ ms with torch .* \d+ ms with lowbit", out)
    assert (tmp_path / "lowbit-compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "start"), [("x.SVG", b"<?xml"), ("x.pdf", b"%PDF"), ("curves", b"\x89PNG")]
)
def test_the_plot_has_the_format_that_its_name_says(command, tmp_path, name, start):
    assert command("compare", "--steps", "1", "--plot", name, "--no-real-size")[0] == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_an_absurd_number_of_steps_is_refused(command):
    code, out, errors = command("compare", "--steps", 10**20)
    assert (code, out) == (2, "")
    assert "--steps" in errors


def test_a_file_name_stays_text(command, tmp_path):
    name = "[bold]$x_{$ :smile: 日本語.txt"
    (tmp_path / name).write_text(TEXT, encoding="utf-8")
    code, out, _ = command(
        "compare", "--text", name, "--steps", "1", "--plot", "[red].png", "--no-real-size"
    )
    assert code == 0
    assert name in out
    assert (tmp_path / "[red].png").exists()


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(command, tmp_path, monkeypatch):
    monkeypatch.setattr("lowbit.cli.compare._HELD_OUT_WINDOWS", 1)
    (tmp_path / "é日.txt").write_text(TEXT, encoding="utf-8")
    with redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), "cp1252")):
        assert command("compare", "--text", "é日.txt", "--steps", "1", "--no-real-size")[0] == 0
    out.seek(0)
    assert r"é\u65e5.txt" in out.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_text_was_saved_does_not_matter(tmp_path, encoding, newline):
    (tmp_path / "t").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "t") == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (None, ["--text", "t.txt"], "cannot read 't.txt': No such file"),
        (None, ["--text", "."], "cannot read '.'"),
        ("", ["--text", "t.txt"], "is empty"),
        (" \n" * 5000, ["--text", "t.txt"], "is empty"),
        ("hello", ["--text", "t.txt"], "too short: it has 5 bytes"),
        (TEXT, ["--text", "t.txt", "--plot", "t.txt"], "would overwrite"),
        (None, ["--plot", "absent/p.png"], "cannot write"),
        (None, ["--steps", "1", "--plot", "p.docx"], "'docx' is not supported"),
        (None, ["--steps", "1", "--plot", "p" * 300 + ".png"], "File name too long"),
        (None, ["--text", "t" * 300], "File name too long"),
    ],
    ids=range(10),
)
def test_errors_are_one_line(command, tmp_path, content, args, message):
    if content is not None:
        (tmp_path / "t.txt").write_text(content, encoding="utf-8")
    code, out, err = command("compare", *args)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_doctor(command):
    code, out, _ = command("doctor", "--json")
    report = json.loads(out)
    assert (code, report["versions"]["torch"]) == (0, torch.__version__)
    cpu = report["devices"][0]
    assert (cpu["device"], cpu["backend"], cpu["self_check"]) == ("cpu", "cpu", "passed")
    code, out, _ = command("doctor")
    assert code == 0
    assert f"llvmlite {report['versions']['llvmlite']}" in " ".join(out.split())
    assert "passed" in out


def test_doctor_prints_a_benchmark_as_markdown_and_goes_on_after_a_failure(command, monkeypatch):
    workloads = {"unfit": ([(-1,)], torch.float32), "small": ([(64, 128)], torch.bfloat16)}
    monkeypatch.setattr("lowbit.cli.doctor._WORKLOADS", workloads)
    monkeypatch.setattr("lowbit.cli.doctor._SECONDS_FOR_EACH", 0.01)
    code, out, _ = command("doctor", "--benchmark")
    assert code == 0
    assert re.search(r"^\| unfit \| failed \|  \| `RuntimeError: .*negative.*` \|$", out, re.M)
    assert re.search(r"^\| small( \| \d+\.\d\d){3} \|$", out, re.M)
    failed, timed = json.loads(command("doctor", "--benchmark", "--json")[1])["benchmark"]
    assert "negative" in failed["error"]
    assert min(timed["fused_seconds"], timed["our_seconds"], timed["speed"]) > 0


@pytest.mark.slow
def test_doctor_says_why_a_device_falls_back():
    printed = run_python("""
        sys.modules["llvmlite"] = None
        from lowbit.cli.doctor import doctor
        doctor(as_json=True)
    """)
    cpu = json.loads(printed)["devices"][0]
    assert (cpu["backend"], cpu["self_check"]) == ("torch", "failed")
    assert "llvmlite" in cpu["why"]

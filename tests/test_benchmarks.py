"""The training benchmarks run, resume, and do their sums right. No figure is checked here."""

import gzip
import importlib
import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from table import HANG_SECONDS, needs_llvm

pytest.importorskip("matplotlib")
pytest.importorskip("sacrebleu")
pytestmark = [needs_llvm, pytest.mark.slow]


@pytest.fixture
def benchmark(monkeypatch, tmp_path, set_threads):
    """Imports a benchmark, with no peers and an empty working folder."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("contenders.peers", lambda names: {})
    return importlib.import_module


@pytest.fixture
def run(benchmark, monkeypatch, capsys):
    """Runs a benchmark, and gives its exit code, output and errors. A crash fails the test."""

    def command(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            benchmark(name).main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return command


def assert_exit_code_follows_the_targets(code, output, targets):
    """It prints a verdict for each target, and exits with 1 if one is missed, or else with 0."""
    verdicts = re.findall(r"^(met|MISSED) ", output, re.MULTILINE)
    assert len(verdicts) == targets
    assert code == (1 if "MISSED" in verdicts else 0)


def test_each_run_is_paired_with_its_reference(run, tmp_path):
    (tmp_path / "wikitext-2").mkdir()
    for split in ("valid", "test"):
        (tmp_path / "wikitext-2" / f"{split}.txt").write_text("one two three four five " * 200)
    chosen = ("--tasks", "language", "--optimizers", "CAME", "Prodigy", "AdamWScheduleFree")
    code, output, _ = run("references", "--data", tmp_path, "--steps", 2, "--seeds", 1, *chosen)
    assert_exit_code_follows_the_targets(code, output, targets=4)
    assert len((tmp_path / "references.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(
    ("met", "expected"), [([True, True], 0), ([True, False], 1), ([False, True], 1)], ids=str
)
def test_one_missed_target_makes_the_exit_code_1(met, expected, benchmark, capsys):
    with pytest.raises(SystemExit) as stop:
        benchmark("report").finish([("a target", x) for x in met])
    assert stop.value.code == expected
    assert_exit_code_follows_the_targets(expected, capsys.readouterr().out, targets=2)


def test_parity_resumes_after_a_run_cut_short(run, tmp_path):
    (tmp_path / "multi30k").mkdir()
    for split in ("train", "val", "test_2016_flickr"):
        for language, line in {"de": "ein hund {} .\n", "en": "a dog {} .\n"}.items():
            text = "".join(map(line.format, range(4))).encode()
            (tmp_path / "multi30k" / f"{split}.{language}.gz").write_bytes(gzip.compress(text))
    arguments = ("parity", "--data", tmp_path, "--tasks", "multi30k", "--steps", 2, "--seeds", 2)
    code, table, progress = run(*arguments)
    assert_exit_code_follows_the_targets(code, table, targets=2)
    assert "| multi30k | BLEU" in table
    assert "lowbit dynamic" in progress.splitlines()[-1]
    journal = tmp_path / "parity.jsonl"
    journal.write_text(journal.read_text()[:-20])
    same_code, same_table, repeated = run(*arguments)
    assert (same_code, same_table) == (code, table)
    assert len(repeated.splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "row", "targets"),
    [
        ("algorithms", ["--optimizers", "Muon"], "| Muon", 1),
        ("pretraining", [], "| int8, sums, factored", 13),
    ],
    ids=["algorithms", "pretraining"],
)
def test_a_language_model_benchmark_prints_its_table(
    name, arguments, row, targets, run, monkeypatch
):
    monkeypatch.setattr("tasks.language.Language.text", b"a few words , " * 200)
    monkeypatch.setattr("tasks.language.Pretraining.batch_size", 2)
    monkeypatch.setattr(f"{name}.tuned", lambda loss_with, **start: start)
    code, table, _ = run(name, "--steps", 2, "--seeds", 2, *arguments)
    assert_exit_code_follows_the_targets(code, table, targets)
    assert row in table
    assert not re.search("nan|inf", table)


def test_the_fine_tune_pairs_its_runs_and_plots_their_gaps(run, benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("tasks.language.Language.text", b"a few words , " * 200)
    monkeypatch.setattr("finetuning.SmolLM2", benchmark("tasks.language").Language)
    code, table, _ = run("finetuning", "--steps", 2)
    assert_exit_code_follows_the_targets(code, table, targets=3)
    assert re.search(r"^\| fp32 +(\| [+-]0\.00\d\d ){2}\|$", table, re.M)
    assert (tmp_path / "finetuning.png").stat().st_size


@pytest.mark.parametrize(
    ("gap", "control", "verdicts"),
    [
        (0.004, 0.1, [True] * 4),
        (-0.01, -0.1, [False, True, True, True]),
        (-0.03, 0.01, [False] * 4),
    ],
)
def test_a_gap_counts_on_either_side_and_a_control_must_show_one(gap, control, verdicts, benchmark):
    pretraining = benchmark("pretraining")
    gaps = {"fp32": [gap], "bf16, sums": [gap]} | dict.fromkeys(pretraining.CONTROLS, (control,))
    assert [met for _, met in pretraining.checks_of(gaps)] == verdicts


def test_each_recipe_is_timed(run, benchmark, monkeypatch):
    monkeypatch.setattr("recipe_times.gpt2_shapes", lambda width, layers: [(64, 128), (128,)])
    code, table, _ = run("recipe_times", "--rounds", 1)
    rows = re.findall(r"^\| .* \| \d+\.\d\d +\|[ .\d]+\|$", table, re.M)
    assert len(rows) == len(benchmark("recipes").RECIPES) - 1
    assert_exit_code_follows_the_targets(code, table, len(benchmark("recipe_times").TARGETS))


def test_the_benchmark_of_8_bit_weights_replays(run, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr("tasks.language.Language.text", b"a few words , " * 200)
    monkeypatch.setattr("int8_weights.SCHEDULES", {"constant": lambda done: 1.0})
    code, table, _ = run("int8_weights", "replay", "--steps", 2)
    assert_exit_code_follows_the_targets(code, table, targets=4)
    assert "| torchao" in table
    assert not re.search("nan|inf", table)


def test_the_gpu_script_notes_each_part_and_goes_on_after_a_failure_or_a_hang(
    run, monkeypatch, tmp_path
):
    parts = {"fails": ("exit(1)",), "passes": ("print('the last line')",)}
    monkeypatch.setattr("gpu.PYTEST", ("-c",))
    monkeypatch.setattr("gpu.TESTS", parts)
    code, printed, _ = run("gpu", "--rehearse", "--only", "tests", "--seconds", HANG_SECONDS)
    assert code == 1
    assert printed == "== test-fails: FAILED\n== test-passes: passed\nthe last line\n"
    assert (tmp_path / "gpu-results" / "summary.txt").read_text() == printed
    monkeypatch.setattr("gpu.TESTS", {"hangs": (f"import time; time.sleep({HANG_SECONDS})",)})
    ended = run("gpu", "--rehearse", "--only", "tests", "--seconds", 0.1)
    assert ended[:2] == (1, "== test-hangs: OUT OF TIME\n")


def test_the_gpu_benchmarks_rehearse_on_the_cpu(run, benchmark, monkeypatch):
    shapes = benchmark("speed").WORKLOADS["resnet101"]
    assert sum(map(math.prod, shapes)) == 44_549_160  # torchvision's count
    monkeypatch.setitem(benchmark("speed").WORKLOADS, "lora", [(64, 128)])
    monkeypatch.setattr("gpu_speed.copy_rate", lambda device: 1e9)
    code, table, _ = run("gpu_speed", "--device", "cpu", "--workload", "lora", "--rounds", 1)
    assert (code, len(re.findall(r"^\| (torch|lowbit).*% \| \d", table, re.M))) == (0, 4)
    small = ("--steps", 2, "--batch", 2, "--width", 64, "--layers", 1)
    code, table, _ = run("gpu_training", "--device", "cpu", *small)
    assert code == 0
    assert re.search(r"^\| 2 \| \d\.\d{4}( \| [+-]0\.0\d{3}){2} \|$", table, re.M)


def test_emulated_products_round_as_bf16_ones_do(benchmark):
    x, y = torch.randn(2, 64, 64).bfloat16()
    with benchmark("emulation").ProductsThroughFp32():
        found = x @ y
    assert torch.equal(found, (x.float() @ y.float()).bfloat16())
    torch.testing.assert_close(found, x @ y)


def test_missing_data_stops_a_benchmark_with_a_usage_error(run, tmp_path):
    code, _, message = run("pretraining", "--data", tmp_path)
    assert code == 2
    assert "valid.txt" in message


def test_a_journal_never_overwrites_another_file(benchmark, tmp_path):
    (notes := tmp_path / "notes").write_text(json.dumps({"mine": 1}))
    with pytest.raises(ValueError, match="holds something else"):
        benchmark("journal").Journal(notes)
    assert json.loads(notes.read_text()) == {"mine": 1}


@pytest.mark.parametrize("best", [0.125, 1, 8])
def test_tuning_walks_to_the_best_values(benchmark, best):
    def loss_with(lr, share):
        return abs(math.log(lr / best)) + abs(math.log(share / 4))

    assert benchmark("tuning").tuned(loss_with, lr=1, share=1) == {"lr": best, "share": 4}


def test_gaps_are_paired_and_targets_can_be_missed(benchmark):
    losses = {"fp32": [3.0, 3.1, 3.2], "lowbit": [2.8, 2.9, 3.0], "lowbit 4-bit": [3, 3.1, 9]}
    results = {name: [{"loss": x} for x in found] for name, found in losses.items()}
    task = benchmark("tasks.base").Task(None)
    row, checks = benchmark("parity").summarise("a task", task, 1e-3, results)
    assert row[4:6] == ["3.10 ± 0.10", "-0.20 ± 0.00"]
    assert [met for _, met in checks] == [False, False]


def test_replay_tells_noise_from_drift(benchmark):
    fidelity = benchmark("fidelity")
    trace = [[torch.ones(4)]] * 10
    truth = [[torch.full((4,), -1.0 + 0.1 * (-1) ** step)] for step in range(10)]
    step, drift, worst = fidelity.replay("", torch.optim.SGD, trace, truth)
    assert [step.item(), drift.item(), worst.item()] == pytest.approx([0.0995, 0, 0.1], abs=1e-4)


def test_a_ratio_of_times_is_taken_within_each_round(benchmark):
    """The ratio of the two medians would be 1.5, and the first round only warms up."""
    first, second = iter([9.0, 0.001, 0.002, 0.010]), iter([1.0, 0.002, 0.003, 0.020])
    turns = benchmark("turns").Turns([first.__next__, second.__next__], rounds=3, warm_up=1)
    assert turns.milliseconds() == ["2", "3"]
    assert turns.ratio(1, 0) == 2


def test_estimate_is_compared_with_each_recipe_that_can_run_the_job(run):
    pytest.importorskip("transformers")
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip("this torch has no chunked loss")
    chosen = ("--models", "GPT2", "--recipes", "8-bit", "bf16, step_in_backward", "--jobs", 4)
    code, output, _ = run(
        "estimate", *chosen, "--width", 64, "--layers", 1, "--tokens", 16, "--no-70b"
    )
    assert_exit_code_follows_the_targets(code, output, targets=1)
    assert re.search(r"--accumulation 2 \| [\d.]+ \([+-][\d.]+%\) +\| +\|", output)


def test_the_whole_job_runs_at_a_small_size_and_opens_its_result(run):
    pytest.importorskip("transformers")
    code, output, _ = run("whole_job", "large", "--layers", 1, "--width", 128)
    assert_exit_code_follows_the_targets(code, output, targets=2)
    assert "met    plain transformers opens" in output


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 refuses 8-bit weights before")
def test_an_offloaded_model_is_compared_with_the_run_without_it(run):
    pytest.importorskip("transformers")
    code, output, _ = run("offloaded_model", "--layers", 4, "--width", 128, "--steps", 2)
    assert_exit_code_follows_the_targets(code, output, targets=3)
    assert "met    the losses" in output
    assert re.search(r"met    [123] of at most 3 blocks", output)

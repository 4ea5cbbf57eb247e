"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from table import needs_llvm
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit.engine.engine import Engine

pytestmark = needs_llvm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.classifier = nn.Linear(64, 64)

    def forward(self, tokens):
        return self.classifier(self.hidden(self.table(tokens))).square().mean()


def what_the_examples_assume(folder):
    model, tokens = Model(), torch.arange(64)
    theirs = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(tokens).backward()
        theirs.step(), theirs.zero_grad()
    dcp.save(
        {"optimizer": state_dict.get_optimizer_state_dict(model, theirs)}, checkpoint_id=folder
    )
    fragile, *rest = model.parameters()
    modules = (lowbit, torch, DistributedDataParallel, ZeroRedundancyOptimizer)
    functions = (
        fully_shard,
        state_dict.get_optimizer_state_dict,
        state_dict.set_optimizer_state_dict,
    )
    return {x.__name__: x for x in (*modules, *functions)} | {
        "model": model,
        "optimizer": lowbit.AdamW(model.parameters()),
        "data": [[tokens, tokens]],
        "batches": [tokens, tokens],
        "fragile": [fragile],
        "rest": rest,
        "tensor": torch.randn(8, 128),
        "samples": torch.randn(64, 128),
        "dcp": dcp,
        "path": folder,
        "wandb": mock.Mock(spec=["log"]),
    }


def hidden_weight(model):
    [weight] = (x for name, x in model.state_dict().items() if name.endswith("hidden.weight"))
    return weight.clone()


RUNNABLE = [
    pytest.param(name, marks=[ranks.on_the_cpu] if "fully_shard" in code else [])
    for name, code in EXAMPLES.items()
    if "deepspeed" not in code  # tests/with_deepspeed runs that one
]


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.filterwarnings("ignore:a plain weight's momentum")  # one example ends by dequantizing
def test_the_example_runs(name, tmp_path, monkeypatch, one_rank):
    if ".plot(" in EXAMPLES[name]:
        pytest.importorskip("matplotlib")
    if torch.__version__ < "2.13" and re.search("quantize_w.*fully_shard", EXAMPLES[name], re.S):
        pytest.skip("FSDP2 refuses 8-bit weights before torch 2.13")
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], scope := what_the_examples_assume(tmp_path))
    before = hidden_weight(scope["model"])
    scope["model"](torch.arange(64)).backward()
    scope["optimizer"].step()
    assert not torch.equal(hidden_weight(scope["model"]), before)


def test_the_architecture_shows_the_steps_own_code():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    [shown] = re.findall(r"```py\nclass Engine:\n(.*?)```", page, re.S)
    assert shown in inspect.getsource(Engine)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]

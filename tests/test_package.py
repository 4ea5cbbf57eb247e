"""What the package promises to programs, and how its modules depend on each other."""

import ast
import importlib
import pydoc
from pathlib import Path

import pytest

import lowbit
from lowbit.optim.catalogue import OPTIMIZERS
from lowbit.state.options import DEFAULTS

ROOT = Path(lowbit.__file__).parent
#: A release's names stay for good: this list only grows.
PUBLIC = {
    "lowbit": """AdamW Adam SGD RMSprop Adagrad Lion AdEMAMix LAMB LARS Muon Monitor fit_codebook
        Adafactor CAME Prodigy AdamWScheduleFree
        memory_report param_groups patch quantize quantize_gradients step_in_backward
        quantize_weights dequantize_weights offload_model distributed extend integrations nn""",
    "lowbit.nn": "StableEmbedding",
    "lowbit.distributed": "compress_gradients",
    "lowbit.extend": """Optimizer Rule Slot State Expr Per
        clamp fma lerp maximum mean minimum rms scalar sign where""",
    "lowbit.integrations.transformers": "attach trainer_optimizer",
    "lowbit.integrations.timm": "register",
    "lowbit.compat.transformers": "Adafactor",
    "lowbit.compat.bitsandbytes": "nn optim",
    "lowbit.compat.bitsandbytes.nn": "Embedding StableEmbedding",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_its_listed_names_and_no_others(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, x) for x in module.__all__)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_help_explains_every_option(name):
    page = pydoc.render_doc(getattr(lowbit, name), renderer=pydoc.plaintext)
    assert [key for key in DEFAULTS if f"|      {key}: " not in page] == []


def test_no_module_imports_anothers_private_name():
    """ruff finds `module._name`, and import-linter checks the layers."""
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lowbit."):
                assert not [x.name for x in node.names if x.name.startswith("_")], path


def test_few_files_stand_outside_the_layers_folders():
    assert 0 < len(list(ROOT.glob("[!_]*.py"))) <= 12

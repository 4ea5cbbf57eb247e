"""What the package promises to programs, and how its modules depend on each other."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

import lowbit

#: A release's names stay for good: this list only grows.
PUBLIC = {
    "lowbit": """AdamW Adam SGD RMSprop Adagrad Lion AdEMAMix LAMB LARS Muon Monitor fit_codebook
        memory_report param_groups quantize quantize_gradients step_in_backward
        distributed extend integrations nn""",
    "lowbit.nn": "StableEmbedding",
    "lowbit.distributed": "compress_gradients",
    "lowbit.extend": """Optimizer Rule Slot State Expr
        clamp fma lerp maximum minimum scalar sign where""",
    "lowbit.integrations.transformers": "trainer_optimizer",
    "lowbit.compat.bitsandbytes": "nn optim",
    "lowbit.compat.bitsandbytes.nn": "Embedding StableEmbedding",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_its_listed_names_and_no_others(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, x) for x in module.__all__)


def test_imports_run_one_way():
    """Between the package's lower layers, and leaving out annotations' own."""
    root, needs = Path(lowbit.__file__).parent, {}
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        part = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lowbit":
                found = node.module.split(".")[1:2] or [x.name for x in node.names]
                needs.setdefault(part, set()).update(set(found) - {part, "optim", "engine"})
    order = list(graphlib.TopologicalSorter(needs).static_order())  # raises on a cycle
    layers = ["ir", "backends", "cli"]
    assert sorted(layers, key=order.index) == layers

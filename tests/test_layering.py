"""Imports point down one list, only `backends/__init__.py` picks a backend, and only `pytorch/` imports PyTorch."""

import ast
import importlib.util
import itertools
from pathlib import Path

import pytest

import mamba_rt
from mamba_rt.backends.cuda import CudaBackend
from mamba_rt.backends.reference import CpuBackend

ROOT = Path(mamba_rt.__file__).parent
# Each may import itself and those after it.
LAYERS = [
    "harness",
    "__init__",
    "cli",
    "server",
    "pytorch",
    "api",
    "operators",
    "training",
    "engine",
    "data",
    "checkpoint",
    "optim",
    "distributed",
    "nn",
    "backends",
    "utils",
]
BACKENDS = {"reference", "cpu", "cuda"}
SUBCLASSES = {("cpu", "reference")}  # the compiled CPU backend replaces only the reference's hot ops
FRAMEWORKS = {"torch", "triton", "transformers", "mamba_ssm"}


def imports_of(file, source):
    """Full dotted names, also those imported inside a function or by a relative name."""
    package = ".".join(["mamba_rt", *Path(file).parts[:-1]])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(file, name):
    layer, part, *_ = *Path(file).with_suffix("").parts, None
    package, used_layer, used_part, *_ = *name.split("."), None, None
    if package != "mamba_rt":
        return package not in FRAMEWORKS or (package, layer) == ("torch", "pytorch")
    if used_layer not in LAYERS:  # a public name, which comes from __init__.py
        used_layer = "__init__"
    if used_layer == "backends" and used_part in BACKENDS:
        return layer == "backends" and (part in ("__init__", used_part) or (part, used_part) in SUBCLASSES)
    if layer == used_layer == "backends" and part != "__init__":
        return used_part == "interface"
    if used_layer == "pytorch":  # or PyTorch would come in with it
        return layer == "pytorch"
    return LAYERS.index(used_layer) >= LAYERS.index(layer)


def test_imports_point_down():
    sources = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}
    assert {Path(file).parts[0].removesuffix(".py") for file in sources} <= set(LAYERS)
    imports = [(file, name) for file, source in sources.items() for name in imports_of(file, source)]
    assert [each for each in imports if not is_allowed(*each)] == []


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("nn/lm.py", "from mamba_rt.engine import state"),
        ("nn/lm.py", "from ..engine import state"),
        ("nn/lm.py", "from mamba_rt import MambaError"),
        ("api/model.py", "from mamba_rt.backends import cuda"),
        ("api/model.py", "def load(): import torch"),
        ("cli/infer.py", "import mamba_rt.pytorch"),
        ("backends/cuda/device.py", "from mamba_rt.backends.reference import maths"),
        ("backends/interface/core.py", "from mamba_rt.backends import open_backend"),
    ],
)
def test_a_wrong_import_is_seen(file, source):
    (name,) = imports_of(file, source)
    assert not is_allowed(file, name)


@pytest.mark.parametrize("backend", [CpuBackend, CudaBackend])
def test_no_part_of_a_backend_hides_a_method_of_an_unrelated_one(backend):
    for first, second in itertools.combinations(backend.__mro__, 2):
        shared = {name for name in vars(first).keys() & vars(second).keys() if not name.startswith("__")}
        assert issubclass(first, second) or not shared, (first, second, shared)

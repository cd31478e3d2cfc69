"""Imports point one way: models never see a backend, and backends see neither models nor each other."""

import ast
import itertools
from pathlib import Path

import pytest

import mamba_rt
from mamba_rt.backends.cuda import CudaBackend
from mamba_rt.backends.reference import CpuBackend

BASE = {"errors", "resources", "schema", "config", "ops"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, BASE),
    "cpu": BASE | {"cpu"},
    "cuda": BASE | {"cuda"},
    "models": BASE | {"models", "parameters"},
}


def test_imports_point_down():
    root = Path(mamba_rt.__file__).parent
    for path in root.rglob("*.py"):
        part, nodes = path.relative_to(root).with_suffix("").parts[0], list(ast.walk(ast.parse(path.read_text())))
        names = [
            f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
        ]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        assert not {name.split(".")[0] for name in names} & {"torch", "triton", "transformers", "mamba_ssm"}, path
        used = {name.split(".")[1] for name in names if name.startswith("mamba_rt.")}
        if part in MAY_IMPORT:
            assert used <= MAY_IMPORT[part], path
        elif part != "devices":
            assert not used & {"cpu", "cuda"}, path


@pytest.mark.parametrize("backend", [CpuBackend, CudaBackend])
def test_no_part_of_a_backend_hides_a_method_of_an_unrelated_one(backend):
    for first, second in itertools.combinations(backend.__mro__, 2):
        shared = {name for name in vars(first).keys() & vars(second).keys() if not name.startswith("__")}
        assert issubclass(first, second) or not shared, (first, second, shared)

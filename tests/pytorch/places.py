"""Where the drop-in's tests run. A place is named `device-dtype`, as a backend is."""

import contextlib
from unittest import mock

import pytest
import torch

from mamba_rt.pytorch import devices
from operands import gpu_of
from tolerances import assert_close

TYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def further(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@contextlib.contextmanager
def opened(name):
    """Gives the device and the type. On the emulator, the CPU's tensors take the path of a GPU's."""
    kind, dtype = name.split("-")
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    if kind in ("cpu", "cuda"):
        yield torch.device(kind), TYPES[dtype]
        return
    with mock.patch.object(devices, "_ON_HOST", devices.OnGpu(gpu_of(kind), torch.device("cpu"), lambda: 0)):
        yield torch.device("cpu"), TYPES[dtype]


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64)


def assert_all_close(found, expected, name, slack=1):
    """For two dicts of tensors."""
    assert found.keys() == expected.keys()
    for key in expected:
        assert_close(exact(found[key]).numpy(), exact(expected[key]).numpy(), name, key, slack)


def results_and_gradients(outputs, inputs, retain_graph=False):
    """The outputs, and the gradients of a fixed random sum of them with respect to a dict of inputs."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    random = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=random).bfloat16().to(each) for each in outputs]
    gradients = torch.autograd.grad(outputs, list(inputs.values()), weights, retain_graph)
    found = {f"output {index}": each for index, each in enumerate(outputs)}
    return found | {f"the gradient of {key}": each for key, each in zip(inputs, gradients, strict=True)}

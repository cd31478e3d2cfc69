"""Runs the operator library on the backends of backends.py."""

import functools

import numpy as np

from backends import assert_close, assert_same_bits, backend
from mamba_rt import backends
from mamba_rt.backends.cuda.array import GpuArray
from mamba_rt.backends.interface.runtime import DTYPES


@functools.cache
def gpu_of(kind):
    """One device of each kind, or None for the CPU. The emulator gives each temporary a guarded allocation."""
    device = getattr(backend(f"{kind}-f32"), "device", None)
    if kind not in ("cpu", "cuda", "portable"):
        for dtype in DTYPES.values():
            backends.eager_backend(device, dtype).isolate = True
    return device


def dtype_of(name):
    return DTYPES[name.split("-")[1]]


def placed(name, value):
    """A NumPy array on that backend's device, with its strides and misalignment. Lists and tuples are looked into."""
    if type(value) in (list, tuple):
        return type(value)(placed(name, each) for each in value)
    if not isinstance(value, np.ndarray) or not (gpu := gpu_of(name.split("-")[0])):
        return value
    if not value.size:
        return backends.to_gpu(value, gpu)
    low, high = np.lib.array_utils.byte_bounds(value)
    memory = np.full(low % 16 + high - low, 0xFF, np.uint8)
    offset = low % 16 + value.ctypes.data - low
    np.ndarray(value.shape, value.dtype, memory.data, offset, value.strides)[...] = value
    base, strides = backends.to_gpu(memory, gpu), tuple(each // value.itemsize for each in value.strides)
    return GpuArray(gpu, base._lease, value.shape, value.dtype, strides, offset, base)


def fetched(value):
    if isinstance(value, list | tuple):
        return tuple(fetched(each) for each in value)
    return np.asarray(value) if isinstance(value, GpuArray) else value


def run(name, operator, *arguments, **options):
    """NumPy in and out. On a GPU it runs twice, and demands the same bits."""
    arguments, options = placed(name, arguments), {key: placed(name, value) for key, value in options.items()}
    found = fetched(operator(*arguments, **options))
    if not name.startswith("cpu"):
        for first, second in zip(_listed(found), _listed(fetched(operator(*arguments, **options))), strict=True):
            assert_same_bits(*(np.frombuffer(each.tobytes(), np.uint8) for each in (first, second)), "a second run")
    return found


def assert_matches_reference(name, operator, *arguments, **options):
    """Against the same call on the host with every float in f64. Returns the results."""

    def exact(value):
        return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype in DTYPES.values() else value

    found = run(name, operator, *arguments, **options)
    expected = operator(*map(exact, arguments), **{key: exact(value) for key, value in options.items()})
    for index, (actual, wanted) in enumerate(zip(_listed(found), _listed(expected), strict=True)):
        assert_close(actual, wanted, name, f"result {index}")
    return found


def assert_gradients(function, inputs, d_outputs, gradients, seed=0):
    """Checks, in f64 and along random directions, the `gradients` of sum(function(*inputs) * d_outputs)."""
    random, step = np.random.default_rng(seed), 1e-6

    def loss(index, moved):
        outputs = _listed(function(*inputs[:index], moved, *inputs[index + 1 :]))
        return sum((output * weight).sum() for output, weight in zip(outputs, _listed(d_outputs), strict=True))

    for index, (value, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        assert gradient.shape == value.shape
        for direction in random.standard_normal((2, *value.shape)):
            slope = (loss(index, value + step * direction) - loss(index, value - step * direction)) / (2 * step)
            scale = np.linalg.norm(gradient)
            assert scale > 0 and abs(slope - (gradient * direction).sum()) < 1e-6 * scale, f"input {index}"


def _listed(results):
    return [each for each in (results if isinstance(results, list | tuple) else [results]) if each is not None]

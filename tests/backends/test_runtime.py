"""Tensors, the planner, the arena and the refusal of what does not fit."""

import itertools

import numpy as np
import pytest

import mamba_rt
from backends import assert_same_bits, backend, tensor
from checkpoints import GOLDEN
from emulator import Emulator
from families import config_of
from mamba_rt import MambaError
from mamba_rt.backends import planning_backend
from mamba_rt.backends.cuda import CudaBackend
from mamba_rt.backends.cuda.planner import plan
from mamba_rt.backends.cuda.tensor import Buffer
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import model, network, tokens

DEVICES = ["emulator-f32", "cuda-f32"]


@pytest.mark.parametrize("name", DEVICES)
def test_views_match_numpy(name):
    ops, values = backend(name), np.arange(60, dtype=np.float32).reshape(6, 10)
    matrix = tensor(ops, values)
    views = [
        lambda x: x[1:4, 2:],
        lambda x: x[:, 3:5][2:],
        lambda x: x[-1][4:7],
        lambda x: x[2:4].reshape(4, 5),
        lambda x: x[:, 2:6].view(np.uint16),
        lambda x: x[4:99],
    ]
    for view in views:
        assert_same_bits(ops.read(view(matrix)), view(values))


@pytest.mark.parametrize("name", DEVICES)
def test_a_fetch_sees_the_values_of_its_time(name):
    """The tensor is larger than the whole staging ring."""
    ops, values = backend(name), np.arange(10_000_003, dtype=np.int32)
    stored = tensor(ops, values)
    earlier = ops.fetch(stored)
    ops.write(stored, -values)
    assert_same_bits(ops.read(stored), -values)
    assert_same_bits(earlier(), values)


@pytest.mark.parametrize("seed", range(5))
def test_buffers_alive_together_never_overlap(seed):
    random = np.random.default_rng(seed)
    lives = {Buffer(int(random.integers(1, 9000)), True): sorted(random.integers(0, 60, 2)) for _ in range(60)}
    offsets, size = plan([[buffer for buffer, life in lives.items() if step in life] for step in range(60)])
    for one, other in itertools.combinations(lives, 2):
        if lives[one][0] <= lives[other][1] and lives[other][0] <= lives[one][1]:
            assert offsets[one] + one.size <= offsets[other] or offsets[other] + other.size <= offsets[one]
    assert max(offsets[buffer] + buffer.size for buffer in lives) <= size < sum(buffer.size for buffer in lives)


@pytest.mark.parametrize("name", DEVICES)
def test_a_program_survives_the_arena_growing(name):
    specimen = model("mamba2", name)
    before, _ = specimen.forward(tokens(1, 5))
    specimen.forward(tokens(3, 70))
    assert_same_bits(specimen.forward(tokens(1, 5))[0], before)


def test_a_step_allocates_nothing():
    net, ids = network("mamba2", "emulator-f32", training=True), tokens(1, 9)
    optimizer = Optimizer(net.parameters, OptimConfig())
    learn = LossProgram(net, (1, 8), optimizer.loss_scale)
    net.ops.reserve("")
    optimizer.reset()
    allocations = net.ops.device.allocations
    learn(ids[:, :-1], ids[:, 1:])
    optimizer.step(1e-3)
    assert net.ops.device.allocations == allocations


def test_what_does_not_fit_is_refused_before_anything_is_allocated():
    ops = CudaBackend(Emulator(free=1 << 30), np.float32)
    net = LanguageModel(ops, config_of("mamba2-130m"), training=True)
    LossProgram(net, (64, 2048), Optimizer(net.parameters, OptimConfig()).loss_scale)
    with pytest.raises(MambaError, match=r"needs [\d,]+ bytes .* and [\d,]+ bytes .* are free: lower the batch"):
        ops.reserve("lower the batch")
    assert ops.device.allocations == 0


@pytest.mark.parametrize("name", ["cuda-bf16"])
def test_offsets_beyond_32_bits(name):
    """The projection's output has more than 2**31 elements, and there are over 65,535 sequences x heads."""
    net = network("mamba2-130m", name, n_layer=1, vocab_size=61)
    ids = tokens(5200, 129)
    whole, last = (LossProgram(net, (len(rows), 128))(rows[:, :-1], rows[:, 1:])() for rows in (ids, ids[-1:]))
    assert_same_bits(whole[-128:], last)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_gemm_that_would_load_a_matrix_while_it_is_written_is_refused(dtype):
    ops = planning_backend(dtype)
    x, both = ops.zeros((8, 64), ops.dtype), ops.zeros((256, 64), ops.dtype)

    def cast_then_multiply(written):
        ops.convert(written, ops.zeros(written.shape, np.float32))
        ops.linear(x, Parameter(both[128:]))
        ops.linear(x, Parameter(both[128:]))

    ops.compile(lambda: cast_then_multiply(both[:128]))
    with pytest.raises(RuntimeError, match="early that convert may still be writing"):
        ops.compile(lambda: cast_then_multiply(both[:129]))


def test_loading_a_model_leaves_malloc_alone(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("the host's malloc was tuned"))
    assert mamba_rt.load(GOLDEN / "mamba2-hf", "cpu").generate([[1]], 1)

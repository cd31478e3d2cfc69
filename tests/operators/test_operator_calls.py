"""What all operators share: the checks, any strides, the caller's stream and the results' memory."""

import copy
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from backends import assert_same_bits
from emulator import Emulator
from mamba_rt import MambaError, backends, operators
from mamba_rt.backends.cuda import dlpack
from mamba_rt.backends.cuda.launch.eager import SPARE_BLOCKS
from mamba_rt.backends.cuda.pool import Pool
from mamba_rt.backends.interface.eager import Stream
from mamba_rt.operators.call import F16, F32, INDICES, Call
from operands import gpu_of, placed, run

DEVICES = ["cpu-f32", "emulator-f32", "cuda-f32"]
VALUES = np.arange(4 * 6 * 10, dtype=np.float32).reshape(4, 6, 10)


def _copies(ops, x):
    return ops.matrix(x), ops.matrix(x, 2), ops.vector(x), ops.blank((3, 5), ops.wide)


def copies(x, stream=None):
    call = Call(stream)
    x = call.take("x", x, "... rows cols")
    results = [("... rows cols", F32), None, ("... rows cols", F16), (x.shape, F32), ("15", F32)]
    return call.run(_copies, F32, (x,), results)


@pytest.mark.parametrize("name", DEVICES)
def test_any_strides_are_read_and_results_are_dense_copies(name):
    stretched = np.broadcast_to(VALUES[0, 0], (3, 2, 10))
    for view in VALUES, VALUES[1:, :, 1:8], VALUES.transpose(2, 0, 1), VALUES[::-1, ::2], VALUES[2, :, 3:4], stretched:
        same, absent, narrow, flat, zeros = run(name, copies, view)
        assert absent is None and same.flags.c_contiguous and not np.shares_memory(same, VALUES)
        for found, expected in (same, view), (narrow, view.astype(F16)), (flat, view), (zeros, np.zeros(15, F32)):
            assert_same_bits(found, expected)


def test_axes_keep_their_sizes_throughout_a_call():
    call = Call()
    call.take("q", VALUES, "B H L")
    assert call.take("v", VALUES[:, :1], "B H|1 10").shape == (4, 1, 10)
    assert call.take("ids", [1, 2], "N", INDICES[0]).dtype == np.int32
    assert call.take("ids", [], "none", INDICES, empty=True).dtype == np.int32
    assert call.take("state", None, "B", optional=True) is None
    for given, axes, message in [
        (VALUES[:, :2], "B H|1 E", "(B, H or 1, E) with B = 4, H = 6, not (4, 2, 10)"),
        (VALUES[0, 0], "... M K", "must have the shape"),
        (VALUES[:0], "X H L", "must not be empty"),
        (VALUES.astype(int), "B H L", "float64 or float32 or bfloat16 or float16, not int64"),
        (None, "B", "must be an array"),
        ([[1], [2, 3]], "B", "must be an array"),
        ([1j], "X", "not complex128"),
        (np.ndarray, "X", "must be an array on one device"),
        (np.ones((1,) * 33), "...", "at most 32 axes"),
    ]:
        with pytest.raises(MambaError, match=f"'v' .*{re.escape(message)}"):
            call.take("v", given, axes)


def test_what_a_gpu_cannot_do_is_refused():
    call = Call()
    call.take("q", placed("emulator-f32", VALUES), "...")
    with pytest.raises(MambaError, match="'v' is on the host, but 'q' is on the GPU"):
        call.take("v", VALUES, "...")
    with pytest.raises(MambaError, match="float64 only on the host"):
        call.run(_copies, np.dtype(np.float64), (), [])
    for stream in "fast", "7", VALUES, -1, 2:
        with pytest.raises(MambaError, match=r"^'stream' must .*$"):
            Call(stream)


def test_work_goes_to_the_callers_stream_and_memory_comes_back_to_it(monkeypatch):
    gpu, x, log = gpu_of("emulator"), placed("emulator-f32", VALUES), []
    sequence_on = gpu.sequence_on
    monkeypatch.setattr(gpu, "hold_back", lambda stream, behind: log.append((stream, "waits for", behind)))
    monkeypatch.setattr(gpu, "sequence_on", lambda stream, work: log.append(stream) or sequence_on(stream, work))
    y = copies(x, SimpleNamespace(cuda_stream=501))[0]
    y.__dlpack__(stream=501)
    copies(y, 502)
    assert log == [(501, "waits for", gpu.stream), 501, (502, "waits for", 501), 502]

    allocations = gpu.allocations
    for _ in range(3):
        copies(y, 502)
    assert gpu.allocations == allocations


def test_a_copy_or_a_view_keeps_the_memory_of_its_array():
    gpu, values = gpu_of("emulator"), VALUES[:3, :, :7]
    kept = copy.copy(backends.to_gpu(values, gpu)), backends.to_gpu(values, gpu).transpose(0, -1, 1)
    later = [backends.to_gpu(-values, gpu) for _ in kept]
    for found, expected in zip((*kept, *later), (values, values.mT, -values, -values), strict=True):
        assert_same_bits(np.asarray(found), expected)
    for axes in (0, 1), (0, 1, -2), (0, 1, 3), (0, 1, "last"):
        with pytest.raises(MambaError, match="'axes'"):
            kept[0].transpose(*axes)


def test_the_second_step_of_a_deep_model_allocates_nothing():
    pool, counts = Pool(gpu := Emulator(free=0), SPARE_BLOCKS), []
    for _ in range(2):
        for size in 64, 48:  # the activations, and then the gradients
            pool.spare.extend([pool.lease(size, Stream(1)) for _ in range(100)])
        counts.append(gpu.allocations)
    assert counts == [200, 200]


def test_spare_memory_is_bounded_and_changes_its_stream_only_after_a_wait():
    pool = Pool(gpu := Emulator(free=8 * 1000), SPARE_BLOCKS)
    for size in range(1000, 1050):
        pool.spare.append(last := pool.lease(size, Stream(1)))
        assert len(gpu.maps) <= 3
    assert pool.lease(size, Stream(5)).buffer is not last.buffer
    pool.drain()
    assert pool.lease(size, Stream(5)).buffer is last.buffer


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8, np.int64, bool])
def test_every_type_passes_through_dlpack(dtype):
    values = VALUES[0].astype(dtype)
    array = backends.to_gpu(values, gpu_of("emulator")).transpose()
    view = dlpack.view_of(array, stream=1)
    assert (view.shape, view.strides, view.dtype) == ((10, 6), (1, 10), values.dtype)
    assert_same_bits(np.asarray(array), values.T)


@pytest.mark.parametrize("name", DEVICES[1:])
def test_a_call_like_an_earlier_one_skips_its_checks_and_reads_its_own_arrays(name, monkeypatch):
    square, checks, take = VALUES[0, :4, :4].copy(), [], Call.take
    monkeypatch.setattr(Call, "take", lambda *given, **named: checks.append(1) or take(*given, **named))
    x, y, turned = placed(name, [square, square + 1, square.T])

    def checked(expected, *given, **named):
        checks.clear()
        assert_same_bits(np.asarray(operators.matmul(*given, **named)), expected)
        return bool(checks)

    assert checked(3 * square @ square, x, x, alpha=3)
    assert not checked(3 * (square + 1) @ (square + 1), y, y, alpha=3)
    assert checked(3 * square @ (square + 1), x, y, alpha=3)
    assert not checked(3 * (square + 1) @ square, y, x, alpha=3)
    assert checked(3 * square @ square.T, x, turned, alpha=3)
    assert checked(5 * square @ (square + 1), x, y, alpha=5)
    assert checked(square @ square, x, x, tf32=False)
    with pytest.raises(MambaError, match="'tf32'"):
        operators.matmul(x, x, tf32=0)
    assert checked(square @ square.T, x, turned, out=y)
    with pytest.raises(MambaError, match="overlap"):
        operators.matmul(x, turned, out=x.transpose().transpose())


def test_the_exchange_functions_see_what_a_capsule_shows():
    torch = pytest.importorskip("torch")
    if (exchange := dlpack.exchange_of(torch.nn.Parameter)) is None:
        pytest.skip("this PyTorch has no exchange functions")
    values = torch.from_numpy(VALUES)
    views = values, values[1:], values.mT, values[0, 0, 1], values[:0], values.half(), values.bfloat16()
    places, layouts, addresses = zip(*map(exchange.glance, views), strict=True)
    assert set(places) == {(1, 0)} and len(set(layouts)) == len(views)
    assert exchange.glance(torch.nn.Parameter(values.clone()))[1] == layouts[0]
    assert list(addresses) == [dlpack.view_of(each, None).address for each in views]


@pytest.mark.parametrize("name", ["cuda-f32"])
def test_a_repeated_call_waits_for_pytorchs_stream(name):
    gpu_of(name.split("-")[0])
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    table, rows = torch.from_numpy(VALUES[0]).cuda(), torch.arange(6, device="cuda")
    for turn, stream in enumerate([None, None, *[torch.cuda.Stream()] * 3]):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(table)
            torch.cuda._sleep(20_000_000)
            found = operators.embedding(late.copy_(table + turn), rows, stream=stream)
            assert_same_bits(np.asarray(found), VALUES[0] + turn)


@pytest.mark.parametrize("name", ["cpu-f32", "cuda-f32"])
def test_pytorch_tensors_on_a_busy_stream(name):
    gpu, torch = gpu_of(name.split("-")[0]), pytest.importorskip("torch")
    if gpu and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    values = torch.from_numpy(VALUES).to("cuda" if gpu else "cpu")
    for stream in (None, torch.cuda.Stream()) if gpu else (None,):
        with torch.cuda.stream(stream):
            late = torch.zeros_like(values)
            if gpu:
                torch.cuda._sleep(20_000_000)
            same = torch.from_dlpack(copies(late.copy_(values).requires_grad_().mT, stream)[0])
            late.detach().zero_()
            assert_same_bits(same.cpu().numpy(), VALUES.transpose(0, 2, 1))

"""GPU arrays in and out. The emulator's memory is the host's, so there NumPy plays the other library."""

import weakref

import numpy as np
import pytest

from backbones import backbone, normal
from backends import assert_same_bits
from mamba_rt import BackboneState, MambaError


class Foreign:
    """A NumPy array that does not look like one."""

    def __init__(self, array, log, device=(1, 0)):
        self.array, self.log, self.__dlpack_device__ = array, log, lambda: device

    def __dlpack__(self, stream):
        self.log.append(("producer holds back", stream))
        return self.array.__dlpack__()


@pytest.fixture
def log():
    return []


@pytest.fixture
def net(log):
    made = backbone("mamba2-odd", "emulator-f32")
    device = made._ops.device
    device.hold_back = lambda stream, behind: log.append(("we hold back", stream))
    device.drain = lambda: log.append("drain")
    return made


def everything(net, x, there, back):
    """Each kind of call, with `there` on what goes in and `back` on what comes out."""
    _, first = net.forward(x)
    y, state, backward = net.vjp(there(x), BackboneState(there(first.values.copy()), first.lengths))
    dx, d_state = backward(there(x[..., :3]), there(first.values.copy()))
    stepper = net.stepper(len(x))
    stepper.write_state(state)
    steps = [stepper.step(there(x[:, t])) for t in range(2)]
    net.take_gradients()
    return [back(each) for each in (y, dx, d_state, *steps, state, stepper.read_state())]


def through_numpy(net, x):
    return everything(net, x, lambda array: array, lambda each: getattr(each, "values", each))


def test_shared_arrays_give_the_bits_of_numpys(net, log):
    x = normal(1, 3, 5).astype(np.float32)
    shared = everything(net, x, lambda array: Foreign(array, log), np.from_dlpack)
    for found, expected in zip(shared, through_numpy(net, x), strict=True):
        assert_same_bits(found, expected)


def test_any_strides_and_types_are_read(net, log):
    x = normal(2, 6, 5).astype(np.float32)
    for view in (x[::-1, 1::2, ::-1], x[:, :3].astype(np.float16, order="F")):
        assert_same_bits(np.from_dlpack(net.forward(Foreign(view, log))[0]), net.forward(view)[0])


def test_streams_are_ordered_and_an_input_is_let_go(net, log):
    x = normal(2, 6, 5).astype(np.float32)
    y, _ = net.forward(Foreign(x, log))
    for stream in (None, 5, -1):
        y.__dlpack__(stream=stream)
    assert log == [("producer holds back", 77), "drain", ("we hold back", 1), ("we hold back", 5)]
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_a_result_is_shared_and_its_memory_is_used_again_only_once_dropped(net, log):
    stepper, x = net.stepper(2), Foreign(normal(2, 5).astype(np.float32), log)
    y = stepper.step(x)
    kept, values = np.from_dlpack(y), np.asarray(y)
    assert np.shares_memory(kept, np.from_dlpack(y))
    del y
    addresses = {np.from_dlpack(stepper.step(x)).ctypes.data for _ in range(4)}
    assert len(addresses) == 1 and kept.ctypes.data not in addresses
    assert_same_bits(kept, values)


def test_a_capsule_names_the_gpu(net, log):
    net._ops.device.dlpack_device = 2, 0
    y, _ = net.forward(Foreign(normal(2, 6, 5).astype(np.float32), log, device=(2, 0)))
    assert y.__dlpack_device__() == (2, 0)
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(y)


def test_arrays_that_cannot_be_read_are_refused(net, log):
    with pytest.raises(MambaError, match="float32, bfloat16 or float16"):
        net.forward(Foreign(normal(2, 6, 5), log))
    with pytest.raises(MambaError, match="'x'"):
        net.forward(Foreign(normal(2, 6, 5), log, device=(2, 1)))


@pytest.mark.parametrize("name", ["cuda-f32", "cuda-bf16"])
def test_pytorch_on_a_busy_stream(name):
    net, x = backbone("mamba2", name), normal(2, 70, 5).astype(np.float32)
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    def late(array):
        values = torch.from_numpy(array.copy()).cuda()
        made = torch.zeros_like(values)
        torch.cuda._sleep(20_000_000)
        return made.copy_(values)

    expected = through_numpy(net, x)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            found = everything(net, x, late, lambda each: torch.from_dlpack(each).cpu().numpy())
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*pair)

    narrow = torch.from_numpy(x).cuda().bfloat16().transpose(0, 1)
    y, _ = net.forward(narrow)
    assert torch.from_dlpack(y).data_ptr() == torch.from_dlpack(y).data_ptr()
    assert_same_bits(np.asarray(y), net.forward(narrow.float().cpu().numpy())[0])


def test_cupy():
    net, x = backbone("mamba2", "cuda-bf16"), normal(2, 70, 5).astype(np.float32)
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        found = everything(net, x, cupy.asarray, lambda each: cupy.from_dlpack(each).get())
    for pair in zip(found, through_numpy(net, x), strict=True):
        assert_same_bits(*pair)

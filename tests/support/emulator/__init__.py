"""A GPU made of g++ and fibres. It runs the kernels behind the real launch code, planner and programs.

It says nothing about speed or memory ordering.
"""

import ctypes
import functools
import hashlib
import itertools
import mmap
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mamba_rt.backends.cuda.arguments import Arguments, pack
from mamba_rt.backends.cuda.compiler import Target
from mamba_rt.utils.resources import cache_folder, shipped

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-march=native"]
MACHINE_FLAGS = ["-O3", "-fno-semantic-interposition"]
KERNEL_FLAGS = [
    "-O1",
    "-fno-gnu-unique",
    "-Wl,-Bsymbolic",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    "-nodefaultlibs",  # linking them is a third of a build, and the machine has loaded them
    "-lm",
    "-lgcc",
]
HOPPER_FLAGS = ["-D__CUDA_ARCH__=900", "-D__CUDA_ARCH_FEAT_SM90_ALL"]


@functools.cache
def why_unavailable():
    if platform.system() != "Linux" or not shutil.which("g++"):
        return "the emulator needs Linux and g++"
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    return None if int(version.split(".")[0]) >= 12 else "the emulator needs g++ 12 or later"


def with_includes(source):
    """The text of all that it includes, with twins in place of their originals."""
    texts, waiting = {}, [source]
    while waiting:
        for name in sorted(set(re.findall(r'#include "(.+?)"', waiting.pop())) - texts.keys()):
            texts[name] = ((HERE if (HERE / name).exists() else shipped("kernels")) / name).read_text()
            waiting.append(texts[name])
    return "".join(texts.values())


def build(name, source, flags):
    key = repr((platform.node(), source, flags, with_includes(source)))
    path = cache_folder() / "emulator" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private) / path.name
            command = ["g++", f"-I{HERE}", f"-I{shipped('kernels')}", "-xc++", "-", "-o", draft, *FLAGS, *flags]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            assert done.returncode == 0, f"{source}\n{done.stderr}"
            draft.replace(path)
    return str(path)


@functools.cache
def machine():
    return ctypes.CDLL(build("machine", '#include "machine.cpp"', MACHINE_FLAGS), ctypes.RTLD_GLOBAL)


def encode_map(view):
    """machine.h's Geometry, of what the driver would take."""
    (sizes, strides, box), address, itemsize = view.geometry(), view.tensor.address, view.tensor.dtype.itemsize
    assert address % 16 == 0 and all(0 <= each < 1 << 40 and each % 16 == 0 for each in strides), view
    assert min(sizes) > 0 and all(0 < each <= 256 for each in box) and box[0] * itemsize in range(16, 129, 16), view
    axes = (each for values in ([itemsize, *strides], sizes, box) for each in [*values, 0, 0, 0, 0][:5])
    return struct.pack("6Q12I32x", address, *axes, len(sizes), 128)


def packed(launch, signature):
    values = [pack(argument, encode_map) for argument in launch.arguments]
    wanted = list(itertools.takewhile(bool, signature))
    assert [len(value) for value in values] == [abs(size) for size in wanted], f"wrong arguments for {launch.kernel}"
    for argument, size in zip(launch.arguments, wanted, strict=True):
        assert isinstance(argument, bytes) or isinstance(argument, float) == (size < 0), f"{launch.kernel}: {argument}"
    arguments = Arguments(values)
    places = (ctypes.c_void_p * len(values)).from_address(arguments.address)
    assert list(map(ctypes.string_at, places, arguments.sizes)) == values, "the arguments did not fit their slots"
    return arguments


class Emulator:
    name = "emulator"
    target = Target("sm_80", 99 << 10)  # the least shared memory of any GPU that we support
    multiprocessors = 2
    dlpack_device, stream = (1, 0), 77  # its memory is the host's
    libraries = {}  # noqa: RUF012 - shared on purpose

    def __init__(self, free=1 << 32):
        self.free_memory, self.maps, self.allocations = free, {}, 0

    def free_bytes(self):
        return self.free_memory

    def allocate(self, size):
        """Ends against a page that cannot be touched, and starts as NaN unless it is large."""
        size, page = -(-size // 16) * 16, mmap.PAGESIZE
        room = mmap.mmap(-1, -(-size // page) * page + page)
        guard = ctypes.addressof(ctypes.c_char.from_buffer(room)) + len(room) - page
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0)
        self.maps[guard - size] = room
        self.allocations += 1
        ctypes.memset(guard - size, 0xFF, min(size, 1 << 24))
        return guard - size

    def free(self, address):
        del self.maps[address]

    def fill(self, address, byte, size):
        ctypes.memset(address, byte, size)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def upload(self, address, data):
        ctypes.memmove(address, data.ctypes.data, len(data))

    def download(self, address, size):
        data = np.frombuffer(ctypes.string_at(address, size), np.uint8).copy()
        return lambda: data

    def hold_back(self, stream, behind):
        pass

    def drain(self):
        pass

    def sequence_on(self, stream, launches):
        return self.sequence(launches, graph=False)

    def load(self, kernels):
        def compiled(kernel):
            # Both targets share the build of a kernel that cannot tell them apart.
            differs = re.search("__CUDA_ARCH|SHARED_LIMIT", with_includes(f'#include "{kernel.path}.cu"'))
            target = self.target if differs else Emulator.target
            flags = KERNEL_FLAGS + HOPPER_FLAGS * target.hopper
            return build(kernel.name, f"{kernel.source(target)}EXPORT({kernel.name})\n", flags)

        machine()
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.libraries]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernel, path in zip(new, pool.map(compiled, new), strict=True):
                self.libraries[kernel] = ctypes.CDLL(path)
                self.libraries[kernel].signature.restype = ctypes.POINTER(ctypes.c_int)

    def sequence(self, launches, graph):
        steps = []
        for launch in [part for each in launches for part in each.parts()]:
            library = self.libraries[launch.kernel]
            threads, shared = (ctypes.c_int * 2).in_dll(library, "launch_shape")
            cluster = ctypes.c_int.in_dll(library, "cluster_blocks").value if hasattr(library, "cluster_blocks") else 1
            assert launch.blocks > 0 and shared <= self.target.shared_limit, launch.kernel
            steps.append((library.enter, packed(launch, library.signature()), launch.blocks, threads, shared, cluster))

        def start():
            for enter, arguments, *shape in steps:
                machine().run_grid(enter, ctypes.c_void_p(arguments.address), *shape)

        return start


class Hopper(Emulator):
    target = Target("sm_90a", 227 << 10)
    multiprocessors = 4
    libraries = {}  # noqa: RUF012

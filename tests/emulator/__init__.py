"""A GPU made of g++ and fibres. It runs the portable kernels behind the real launch code, planner and programs.

It says nothing about speed or memory ordering, and leaves out what only Hopper has.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mamba_rt.cuda.arguments import Arguments, pack
from mamba_rt.cuda.compiler import Target, included
from mamba_rt.resources import cache_folder, shipped

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
KERNEL_FLAGS = [
    "-O1",
    "-march=native",
    "-fno-gnu-unique",
    "-Wl,-Bsymbolic",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


@functools.cache
def why_unavailable():
    if platform.system() != "Linux" or not shutil.which("g++"):
        return "the emulator needs Linux and g++"
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    return None if int(version.split(".")[0]) >= 12 else "the emulator needs g++ 12 or later"


def build(name, source, flags):
    own = [file.read_text() for file in (HERE / "machine.h", *sorted(HERE.glob("lib/*")))]
    key = repr((platform.node(), source, flags, own, included(source) if name != "machine" else None))
    path = cache_folder() / "emulator" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private) / path.name
            command = ["g++", *FLAGS, *flags, f"-I{HERE}", f"-I{shipped('kernels')}", "-xc++", "-", "-o", draft]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            assert done.returncode == 0, f"{source}\n{done.stderr}"
            draft.replace(path)
    return str(path)


@functools.cache
def machine():
    return ctypes.CDLL(build("machine", (HERE / "machine.cpp").read_text(), ["-O3"]), ctypes.RTLD_GLOBAL)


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
            return build(kernel.name, f"{kernel.source(self.target)}EXPORT({kernel.name})\n", KERNEL_FLAGS)

        machine()
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.libraries]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernel, path in zip(new, pool.map(compiled, new), strict=True):
                self.libraries[kernel] = ctypes.CDLL(path)
                self.libraries[kernel].signature.restype = ctypes.c_char_p

    def sequence(self, launches, graph):
        steps = []
        for launch in launches:
            library = self.libraries[launch.kernel]
            given = "".join({int: "i", float: "f"}.get(type(argument), "t") for argument in launch.arguments)
            assert given == library.signature().decode(), f"wrong arguments for {launch.kernel}"
            assert launch.blocks > 0
            arguments = Arguments([pack(argument, None) for argument in launch.arguments])
            steps.append((library.enter, arguments, launch.blocks, *(ctypes.c_int * 2).in_dll(library, "launch_shape")))

        def start():
            for enter, arguments, *shape in steps:
                machine().run_grid(enter, ctypes.c_void_p(arguments.address), *shape)

        return start

from mamba_rt.backends.cuda.launch.extras.slots import strided, swapped
from mamba_rt.backends.interface.extras.matmul import I8, I32, Matmul, MatmulOptions
from mamba_rt.operators.call import F32


def record(backend):
    ops = backend("bf16")

    def square(size, dtype):
        return strided(ops.empty((size, size), dtype))

    def work():
        ops.matmuls([Matmul(square(8192, I8), square(8192, I8))] * 3, MatmulOptions(I32))
        ops.matmuls([Matmul(square(512, F32), square(512, F32))], MatmulOptions(F32, tf32=True))
        x = square(4096, F32)
        ops.matmuls_backward([x], [Matmul(x, swapped(x))], MatmulOptions(F32, activation="gelu"))
        ops.unpack_values(ops.pack_values(ops.empty((8192, 8192), I8), "int4"), "int4")

    ops.compile(work)

from mamba_rt.backends.cuda.launch.extras.slots import strided, swapped
from mamba_rt.backends.interface.extras.matmul import I8, I32, Product, Recipe
from mamba_rt.operators.call import F32


def record(backend):
    ops = backend("bf16")

    def square(size, dtype):
        return strided(ops.empty((size, size), dtype))

    def work():
        ops.products([Product(square(8192, I8), square(8192, I8))] * 3, Recipe(I32))
        ops.products([Product(square(512, F32), square(512, F32))], Recipe(F32, tf32=True))
        x = square(4096, F32)
        ops.products_backward([x], [Product(x, swapped(x))], Recipe(F32, activation="gelu"))
        ops.unpack_values(ops.pack_values(ops.empty((8192, 8192), I8), "int4"), "int4")

    ops.compile(work)

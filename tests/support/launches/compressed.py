from emulator import Emulator


def record(backend):
    portable = backend("bf16")
    portable.device = Emulator()  # no shape gets the portable product on Hopper
    for ops in portable, backend("bf16"), backend("f32"):

        def work(ops=ops):
            x = ops.empty((8192, 8192), ops.dtype)
            arranged = ops.sparse_arrange(*ops.sparse_prune(x))
            return ops.sparse_expand(arranged, x.shape), ops.sparse_linear(x, arranged, 8192, None)

        ops.compile(work)

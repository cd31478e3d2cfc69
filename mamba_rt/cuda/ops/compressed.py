from mamba_rt.cuda.ops.eager import Eager


class Compressed(Eager):
    pass

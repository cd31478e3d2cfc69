from mamba_rt.cuda.ops.eager import Eager


class Bags(Eager):
    pass

from mamba_rt.cuda.ops.eager import Eager


class Memories(Eager):
    pass

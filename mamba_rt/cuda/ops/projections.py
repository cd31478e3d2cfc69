from mamba_rt.cuda.ops.eager import Eager


class Projections(Eager):
    pass

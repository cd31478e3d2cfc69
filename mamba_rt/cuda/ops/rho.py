from mamba_rt.cuda.ops.eager import Eager


class Rho(Eager):
    pass

from mamba_rt.cpu.eager import Eager


class Rho(Eager):
    pass

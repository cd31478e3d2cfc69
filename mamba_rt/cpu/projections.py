from mamba_rt.cpu.eager import Eager


class Projections(Eager):
    pass

from mamba_rt.cpu.eager import Eager


class Bags(Eager):
    pass

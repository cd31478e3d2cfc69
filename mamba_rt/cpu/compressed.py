from mamba_rt.cpu.eager import Eager


class Compressed(Eager):
    pass

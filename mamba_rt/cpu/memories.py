from mamba_rt.cpu.eager import Eager


class Memories(Eager):
    pass

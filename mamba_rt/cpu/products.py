from mamba_rt.cpu.eager import Eager


class Products(Eager):
    pass

from mamba_rt.cuda.ops.eager import Eager


class Products(Eager):
    pass

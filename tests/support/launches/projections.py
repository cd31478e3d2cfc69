from mamba_rt.backends.interface.extras.pointwise_norm import PointwiseNorm
from mamba_rt.backends.interface.extras.projections import Coded, Coding, Projection, Relu
from mamba_rt.backends.interface.runtime import Parameter


def record(backend):
    ops = backend("bf16")
    x, weight = ops.zeros((8192, 4 * 256), ops.dtype), ops.zeros((4 * 256, 256), ops.dtype)
    coded = Coded(ops.zeros(weight.shape, ops.dtype), ops.zeros((1,), ops.wide))
    gain = Parameter(*(ops.zeros((256,), ops.wide) for _ in range(2)))
    alpha = Parameter(*(ops.zeros((1,), ops.wide) for _ in range(2)))

    def program():
        ops.bit_codes(coded, weight, Coding("ternary"))
        ops.masked_product(ops.project(x, Projection(Parameter(weight), coded=coded), Relu()), x)
        ops.norm_heads_backward(ops.norm_heads(x, None, gain, gain, 1e-5), x, None, gain, gain, 1e-5)
        norm = PointwiseNorm("erf", gain, gain, alpha, alpha)
        ops.pointwise_norm_backward(ops.pointwise_norm(x, None, norm), x, None, norm)

    ops.compile(program)

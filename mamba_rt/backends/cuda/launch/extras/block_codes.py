"""Launches for values stored as small codes."""

from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.extras.block_codes import code_type, stored_sizes
from mamba_rt.utils.sizes import ceil_div


class BlockCodes(Eager):
    def quantize_blocks(self, x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        size, blocks = stored_sizes(x.size, bits)
        codes, scales = self.empty((size,), code_type(bits)), self.empty((blocks,), self.wide)
        arguments = codes, scales, x, x.size
        self.launch(
            "extras/block_quant/quantize_blocks", ceil_div(x.size, 8 * 256), *arguments, BITS=bits, ALIGNED=x.aligned()
        )
        return codes, scales

    def dequantize_blocks(self, codes: Tensor, scales: Tensor, count: int, bits: int) -> Tensor:
        x = self.empty((count,), self.wide)
        self.launch(
            "extras/block_quant/dequantize_blocks", ceil_div(count, 4 * 256), x, codes, scales, count, BITS=bits
        )
        return x

from typing import Any

from mamba_rt.cuda.ops.eager import Eager


class Rho(Eager):
    def rho_attention(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    rho_attention_backward = rwkv8 = rwkv8_backward = rho_attention

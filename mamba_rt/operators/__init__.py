"""The kernels as functions, on NumPy arrays or on GPU arrays. See docs/operators/. The submodules are private."""

from mamba_rt.backends import GpuArray
from mamba_rt.backends.interface.extras.memories import Wiring
from mamba_rt.operators.block_codes import dequantize_blocks, quantize_blocks
from mamba_rt.operators.call import to_gpu
from mamba_rt.operators.compressed import (
    Int4Weight,
    SparseWeight,
    int4_linear,
    int4_weight,
    sparse_expand,
    sparse_linear,
    sparse_linear_backward,
    sparse_prune,
    sparse_weight,
)
from mamba_rt.operators.embeddings import embedding, embedding_backward, embedding_bag, embedding_bag_backward
from mamba_rt.operators.matmul_plans import ArraySpec, MatmulPlan
from mamba_rt.operators.matmuls import matmul, matmul_backward, pack_values, unpack_values
from mamba_rt.operators.memories import (
    memory_step,
    memory_step_backward,
    split_pyramid_step,
    split_pyramid_step_backward,
)
from mamba_rt.operators.pointwise_norm import pointwise_norm, pointwise_norm_backward
from mamba_rt.operators.projections import (
    bit_linear,
    bit_linear_backward,
    bit_quantize,
    relu_lowrank,
    relu_lowrank_backward,
)
from mamba_rt.operators.rho import rho_attention, rho_attention_backward, rwkv8, rwkv8_backward
from mamba_rt.operators.scans import (
    causal_conv,
    causal_conv_backward,
    mamba1_scan,
    mamba1_scan_backward,
    mamba2_scan,
    mamba2_scan_backward,
    mamba3_scan,
    mamba3_scan_backward,
)
from mamba_rt.operators.scores import l1_attention, l1_attention_backward, l1_scores, l1_scores_backward
from mamba_rt.operators.wiring import SplitWiring, graph_wiring, grid_wiring, pyramid_wiring, split_pyramid_wiring

__all__ = [
    "ArraySpec",
    "GpuArray",
    "Int4Weight",
    "MatmulPlan",
    "SparseWeight",
    "SplitWiring",
    "Wiring",
    "bit_linear",
    "bit_linear_backward",
    "bit_quantize",
    "causal_conv",
    "causal_conv_backward",
    "dequantize_blocks",
    "embedding",
    "embedding_backward",
    "embedding_bag",
    "embedding_bag_backward",
    "graph_wiring",
    "grid_wiring",
    "int4_linear",
    "int4_weight",
    "l1_attention",
    "l1_attention_backward",
    "l1_scores",
    "l1_scores_backward",
    "mamba1_scan",
    "mamba1_scan_backward",
    "mamba2_scan",
    "mamba2_scan_backward",
    "mamba3_scan",
    "mamba3_scan_backward",
    "matmul",
    "matmul_backward",
    "memory_step",
    "memory_step_backward",
    "pack_values",
    "pointwise_norm",
    "pointwise_norm_backward",
    "pyramid_wiring",
    "quantize_blocks",
    "relu_lowrank",
    "relu_lowrank_backward",
    "rho_attention",
    "rho_attention_backward",
    "rwkv8",
    "rwkv8_backward",
    "sparse_expand",
    "sparse_linear",
    "sparse_linear_backward",
    "sparse_prune",
    "sparse_weight",
    "split_pyramid_step",
    "split_pyramid_step_backward",
    "split_pyramid_wiring",
    "to_gpu",
    "unpack_values",
]

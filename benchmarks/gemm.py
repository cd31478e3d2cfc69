"""Our GEMMs beside cuBLAS's, in turns within one run, on random data. Needs the `cublas` extra.

python benchmarks/gemm.py [large] [medium] [few] [f32] [--sweep]
"""

import argparse
import statistics

import numpy as np

from mamba_rt.backends import open_backend
from mamba_rt.backends.cuda import CudaBackend
from mamba_rt.backends.cuda.launch.gemm import HOPPER_SHAPES, Tiling, choose_tiling
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.cli import plain_errors
from timing import seconds

LAYERS = [(768, 3072), (768, 3352), (1536, 768), (768, 50288), (2048, 8512), (4096, 2048)]  # (K, N)
LAYERS_2_8B = [(2560, 10576), (5120, 2560), (2560, 50288)]
PRODUCTS = "y", "dx", "dw"
SUITES = {  # the dtype, cuBLAS's mode, and the problems
    "large": ("bf16", "cublas", [(each, 32768, *layer) for layer in LAYERS for each in PRODUCTS]),
    "medium": ("bf16", "cublas", [("y", rows, *layer) for layer in LAYERS for rows in (256, 1024, 4096)]),
    "few": ("bf16", "cublas", [("y", rows, *layer) for layer in LAYERS_2_8B for rows in (1, 8, 64)]),
    "f32": (
        "f32",
        "cublas-pedantic",
        [(each, 8192, *layer) for layer in LAYERS[1:3] + LAYERS[5:] for each in PRODUCTS],
    ),
}
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def random_matrix(ops: CudaBackend, rows: int, cols: int, padded: bool = True) -> Tensor:
    """Activations have the padded rows that a model gives them; weights are contiguous."""
    stride = ops.empty((rows, cols), ops.dtype).stride if padded else cols
    flat = ops.zeros((rows * stride,), ops.dtype)
    done = min(len(NOISE), flat.size)
    ops.write(flat[:done], NOISE[:done])
    while more := min(done, flat.size - done):
        ops.copy(flat[done : done + more], flat[:more])
        done += more
    return flat.reshape(rows, stride)[:, :cols]


def compare(ours: CudaBackend, theirs: CudaBackend, product: str, m: int, k: int, n: int, sweep: bool) -> float:
    """With few rows, the weights rotate through more copies than L2 holds."""
    x, y = random_matrix(ours, m, k), random_matrix(ours, m, n)
    weights = [random_matrix(ours, n, k, padded=False) for _ in range(8 if m <= 64 else 1)]
    grad, repeats = ours.zeros((n, k), np.float32), 1 if m > 4096 else 16
    ours.reserve("")

    def program(ops: CudaBackend, tiling: Tiling | None = None):
        def products() -> None:
            for weight in (weights * repeats)[:repeats]:
                if product == "y":
                    ops.gemm(y, x, weight, transpose_b=True, tiling=tiling)
                elif product == "dx":
                    ops.gemm(x, y, weight, tiling=tiling)
                else:
                    ops.gemm(grad, y, x, transpose_a=True, accumulate=True, tiling=tiling)

        return ops.compile(products)

    def timed(work) -> float:
        return seconds(ours, work, window=0.015, rounds=1) / repeats

    rivals = program(ours), program(theirs)
    own, other = map(statistics.median, zip(*([timed(each) for each in rivals] for _ in range(3)), strict=True))
    work, unit = (2 * k * n / 1e9, "GB/s") if m <= 64 else (2 * m * k * n / 1e12, "TFLOP/s")
    problem = f"{product:2} M={m:<6} K={k:<5} N={n:<6}"
    print(f"{problem} ours {work / own:6.0f}  cuBLAS {work / other:6.0f} {unit}  {other / own:.2f}")
    if sweep and ours.dtype.itemsize == 2:
        shape = {"y": (m, n, k), "dx": (m, k, n), "dw": (n, k, m)}[product]
        sms, splits = ours.device.multiprocessors, product == "dw"
        chosen = choose_tiling(*shape, True, splits, sms)
        options = [
            Tiling(*each, slices)
            for each in (*HOPPER_SHAPES, (2, 2, 2), (1, 4, 1))
            for slices in (range(1, 17) if splits else [1])
        ]
        options.sort(key=lambda each: each.cycles(*shape, sms))
        print(
            "    ",
            *(
                f"{'*' * (t == chosen)}{t.rows}{t.cols}{t.cluster}/{t.slices}:{other / timed(program(ours, t)):.2f}"
                for t in options[:7]
            ),
        )
    return other / own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--sweep", action="store_true", help="also time the tilings that the rule ranks first")
    options = parser.parse_args()
    with plain_errors():
        for name in options.suites:
            dtype, mode, problems = SUITES[name]
            backends = open_backend("cuda", dtype), open_backend("cuda", dtype, gemm=mode)
            ratios = [compare(*backends, *problem, options.sweep) for problem in problems]
            print(
                f"{name}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}\n", flush=True
            )

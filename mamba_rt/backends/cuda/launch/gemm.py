"""Matrix products. Every kernel absorbs K in the same order, so the choice among them changes no bit.

Only a weight's gradient is ever split along K: it sums over the batch anyway.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mamba_rt.backends.cuda import cublas
from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.gradients import WeightGradients
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.utils.sizes import ceil_div, round_up

TILE = 64
SMALL_M = 64
# A one-token GEMV throttles its weight prefetch only if the matrix has fewer elements than this.
# Larger ones gain nothing.
EARLY_WEIGHTS = 32 << 20
LONG_GEMM = 15 * 10**9  # multiplications, from which it pays to run another launch beside it
SHORT_K = 256  # up to which a product's time goes to writing its results


@dataclass(frozen=True)
class Tiling:
    """A block's share of the output in tiles, the blocks of a cluster, and the slices of K."""

    rows: int
    cols: int
    cluster: int = 1
    slices: int = 1
    multiprocessors: int | None = None  # if it leaves the others to a launch beside it

    def blocks(self, m: int, n: int) -> int:
        return round_up(ceil_div(m, self.rows * TILE), self.cluster) * ceil_div(n, self.cols * TILE) * self.slices

    def boxes(self, k: int) -> int:
        """For each warp's results on their way out. A short K can spare a stage for more."""
        return 4 if k <= SHORT_K else 2

    def job_cycles(self, k: int, slowness: int = 1) -> float:
        """An estimate for an H100, where a step is bound by the tensor cores or by loads from L2."""
        step = max(128 * self.rows * self.cols, 180 * self.rows + 160 * self.cols / self.cluster) + 30
        step += 24 * (self.cols > 2 * self.cluster)  # so much from L2 costs power, and so speed
        return ceil_div(k, TILE * self.slices) * step * slowness + 500 + (400 + 50 * self.rows) * self.cols

    def cycles(self, m: int, n: int, k: int, at_a_time: int, slowness: int = 1) -> float:
        adding_slices = 4000 + self.slices * m * n / 300 if self.slices > 1 else 0
        gathering = 1500 if self.cluster > 1 else 0  # a cluster's blocks start and end together
        return ceil_div(self.blocks(m, n), at_a_time) * self.job_cycles(k, slowness) + adding_slices + gathering


HOPPER_SHAPES = (2, 4, 2), (2, 3, 2), (2, 4, 1), (2, 3, 1), (2, 2, 1), (2, 1, 1), (1, 2, 1), (1, 1, 1)
PORTABLE_SHAPES = (2, 2, 1), (1, 1, 1)


@functools.cache
def choose_tiling(
    m: int,
    n: int,
    k: int,
    hopper: bool,
    may_split: bool,
    multiprocessors: int,
    shapes: tuple[tuple[int, int, int], ...] = (),
) -> Tiling:
    slicings = {_slices(k, wanted) for wanted in range(1, 65)} if may_split else {1}
    shapes = shapes or (HOPPER_SHAPES if hopper else PORTABLE_SHAPES)
    options = (Tiling(*shape, slices) for shape in shapes for slices in sorted(slicings))
    pace = (multiprocessors, 1) if hopper else (2 * multiprocessors, 8)
    return min(options, key=lambda tiling: tiling.cycles(m, n, k, *pace))


def roomy_tiling(m: int, n: int, k: int, multiprocessors: int) -> Tiling | None:
    """For a weight's gradient: the largest tiles, on as few SMs as take no more rounds. None if that leaves too few.

    Where there are few tiles, K is split until they fill two thirds of the SMs.
    """
    if m * n * k < LONG_GEMM or min(m, n) < 4 * TILE:
        return None
    tiling = Tiling(*HOPPER_SHAPES[0])
    tiling = replace(tiling, slices=_slices(k, max(1, round(2 / 3 * multiprocessors / tiling.blocks(m, n)))))
    jobs = tiling.blocks(m, n)
    used = round_up(ceil_div(jobs, ceil_div(jobs, multiprocessors)), tiling.cluster)
    return replace(tiling, multiprocessors=used) if used <= 0.85 * multiprocessors else None


def _slices(k: int, wanted: int) -> int:
    """Of equal length, without any that would be empty."""
    steps = ceil_div(k, TILE)
    return ceil_div(steps, ceil_div(steps, wanted))


@dataclass(frozen=True)
class SmallMTiling:
    """The constants of kernels/gemm/small_m.cuh."""

    tokens: int
    cols: int
    cluster: int
    depth: int
    stages: int


def choose_small_m_tiling(m: int, n: int, k: int, multiprocessors: int) -> SmallMTiling:
    """At most a block for each SM. With few tokens it leaves room there for the next product to start loading."""
    tokens, tiles = next(size for size in (8, 16, 32, 64) if size >= m), k // TILE
    # A lone token's small product is best on a few SMs of its own, with all of its weights waiting there.
    widest = min(16 if n <= 256 else 128, (192 << 10) // (2 * k) // 16 * 16)
    if m == 1 and n <= widest * (multiprocessors // 3):
        depth = max(size for size in range(1, 33) if tiles % size == 0)
        return SmallMTiling(tokens, widest, 1, depth, tiles // depth)
    # A narrow product has few blocks, which would each take long to read a large x, so they share out its rows.
    if tokens >= 32 and n <= 256 and k >= 4096 and tiles % 8 == 0:
        return SmallMTiling(16, 16, 1, 8, 6)

    sizes = range(16, 128, 8) if tokens == 8 else (16, 32, 64, 96) if n <= 256 else (32, 64, 96)
    cols = next((size for size in sizes if size * multiprocessors >= n), 128)
    fit = ((104 if tokens <= 16 else 216) << 10) // (2 * TILE * (cols + tokens))
    # L2 cannot serve a large x to every block as fast as the weights arrive.
    cluster = 1 if tokens < 32 or k < 2048 or n < 2048 or cols == 128 else 4 if n <= 32 * 128 else 2
    most = max(1, fit // (4 if cluster == 1 else 6))
    depth = max(size for size in (1, 2, 3, 4, 6, 8) if tiles % size == 0 and size <= most)
    return SmallMTiling(tokens, cols, cluster, depth, min(tiles, fit) // depth)


class Gemm(WeightGradients):
    def linear(self, x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        y = self.empty((x.shape[0], weight.value.shape[0]), self.wide if wide else self.dtype)
        self.gemm(y, x, weight.value, transpose_b=True, bias=value_of(bias))
        return y

    def linear_backward(
        self, dy: Tensor, x: Tensor, weight: Parameter, bias: Parameter | None = None, dx: Tensor | None = None
    ) -> Tensor:
        if bias:
            self.add_rows(bias.grad, dy)
        dx = dx or self.empty(x.shape, self.dtype)
        self.gemm(dx, dy, weight.value)
        if weight.grad:
            self.put_off(functools.partial(self.gemm, weight.grad, dy, transpose_a=True, accumulate=True), x)
        return dx

    def gemm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: Tensor | None = None,
        accumulate: bool = False,
        tiling: Tiling | None = None,
    ) -> None:
        """out = a b + bias. With `accumulate`, `out` is a contiguous f32 matrix that the product is added to."""
        if self.gemm_mode != "deterministic":
            return self._cublas(out, a, b, (transpose_a, transpose_b), bias, accumulate)
        (m, n), k = out.shape, a.shape[0 if transpose_a else 1]
        aligned = a.aligned() and b.aligned() and out.aligned()
        hopper = aligned and self.dtype.itemsize == 2 and self.device.target.hopper
        exact = self.dtype.itemsize == 4 and not self.tf32
        if aligned and m <= SMALL_M and transpose_b and not (transpose_a or accumulate or tiling or self.tf32):
            (self._small_m_hopper if hopper and k % TILE == 0 else self._small_m)(out, a, b, bias)
            return self.declare(writes=[out], early_loads=[b])

        if hopper and self.is_put_off:
            tiling = tiling or roomy_tiling(m, n, k, self.device.multiprocessors)
        tiling = tiling or choose_tiling(m, n, k, hopper, accumulate, self.device.multiprocessors)
        constants: dict[str, Constant] = {
            "Out": out.dtype,
            "A_K_IN_ROW": not transpose_a,
            "B_K_IN_ROW": transpose_b,
            "ACCUMULATE": accumulate and tiling.slices == 1,
            "ROW_TILES": tiling.rows,
            "COL_TILES": tiling.cols,
        }
        with self.slices_of(out, tiling) as (target, slice_rows):
            rest = bias, m, n, k, ceil_div(k, TILE * tiling.slices) * TILE, slice_rows
            if hopper:
                blocks, ring = self.ring_shape(tiling, m, n, k)
                maps = TensorMap(target, rows=16), TensorMap(a), TensorMap(b)
                self.launch("gemm/gemm_wgmma", blocks, *maps, target, *rest, **constants | ring)
            elif exact and aligned and tiling.rows == 2 and not any(each.shape[1] % 4 for each in (out, a, b)):
                self.launch("gemm/gemm_f32", tiling.blocks(m, n), target, a, b, *rest, **constants)
            else:
                constants |= {"ALIGNED": aligned, "TF32": self.tf32}
                self.launch("gemm/gemm_tiled", tiling.blocks(m, n), target, a, b, *rest, **constants)

    @contextlib.contextmanager
    def slices_of(self, out: Tensor, tiling: Tiling) -> Iterator[tuple[Tensor, int]]:
        """Where a GEMM writes, and the rows there of each slice of K. Several slices are then added to `out`."""
        (m, n), slice_rows, target = out.shape, round_up(out.shape[0], TILE), out
        if tiling.slices > 1:
            partials = self.empty((tiling.slices * slice_rows * n,), self.wide)
            target = partials.reshape(tiling.slices * slice_rows, n)
        yield target, slice_rows
        self.declare(writes=[target], leaves_room=bool(tiling.multiprocessors))
        if tiling.slices > 1:
            self.add_rows(out, partials.reshape(tiling.slices, slice_rows * n)[:, : m * n])

    def ring_shape(self, tiling: Tiling, m: int, n: int, k: int) -> tuple[int, dict[str, Constant]]:
        """The blocks of a persistent GEMM, and the sizes that kernels/gemm/ring.cuh needs."""
        multiprocessors = tiling.multiprocessors or self.device.multiprocessors
        blocks = min(tiling.blocks(m, n), multiprocessors // tiling.cluster * tiling.cluster)
        sizes = {"ROW_TILES": tiling.rows, "COL_TILES": tiling.cols, "CLUSTER": tiling.cluster}
        return blocks, {**sizes, "BOXES": tiling.boxes(k)}

    def _small_m_hopper(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        (m, n), k = out.shape, x.shape[1]
        tiling = choose_small_m_tiling(m, n, k, self.device.multiprocessors)
        shape = {name.upper(): size for name, size in vars(tiling).items()}
        arguments = (
            out,
            TensorMap(x, tiling.tokens, tiling.depth),
            TensorMap(weight, tiling.cols, tiling.depth),
            bias,
            m,
            n,
            k,
        )
        blocks = round_up(ceil_div(n, tiling.cols), tiling.cluster) * ceil_div(m, tiling.tokens)
        early = blocks <= self.device.multiprocessors and n * k < EARLY_WEIGHTS
        self.launch("gemm/gemm_small_m_hopper", blocks, *arguments, Out=out.dtype, **shape, EARLY=early)

    def _small_m(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        (m, n), k = out.shape, x.shape[1]
        tokens = next(size for size in (8, 16, 32, 64) if size >= m)
        shape = self.streamed_shape(tokens, n, k)
        self.launch(
            "gemm/gemm_small_m", ceil_div(n, shape["ROWS"]), out, x, weight, bias, m, n, k, Out=out.dtype, **shape
        )

    def streamed_shape(self, tokens: int, n: int, k: int) -> dict[str, int]:
        """The constants of kernels/gemm/streamed.cuh, for `n` rows of weights in all."""
        rows = next((size for size in (64, 32) if n // size >= 2 * self.device.multiprocessors), 16)
        line = 512 if rows + tokens <= 32 else 256  # bytes
        depth = line // self.dtype.itemsize
        stages = max(2, min(ceil_div(k, depth) + 1, (96 << 10) // ((rows + tokens) * (line + 16))))
        return {"TOKENS": tokens, "ROWS": rows, "DEPTH": depth, "STAGES": stages}

    def _cublas(
        self, out: Tensor, a: Tensor, b: Tensor, transposes: tuple[bool, bool], bias: Tensor | None, accumulate: bool
    ) -> None:
        if bias:
            self.convert(out, bias)  # a vector's stride is 0, so it fills every row
        compute = "pedantic" if self.gemm_mode == "cublas-pedantic" else "tf32" if self.tf32 else "f32"
        self.record(cublas.gemm(self.device, out, a, b, transposes, accumulate or bool(bias), compute))

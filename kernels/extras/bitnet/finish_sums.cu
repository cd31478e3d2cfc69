// z = sums * scale * factor + bias;  out = z, or with `relu`, max(z - threshold, 0) where the mask is not 0.
// Each row has `heads` scales, or with none, all share one. The mask repeats every `period` columns.
// All vectors may be absent, and `out` may be `sums`. A thread takes VEC neighbours.
#include "lib/common.cuh"

template <class E> inline bool is_zero(E value) {
    if constexpr (sizeof(E) == 1) return value == 0;
    else return widen(value) == 0.f;
}

extern "C" __global__ void __launch_bounds__(256)
finish_sums(Matrix<T> out, Matrix<In> sums, Vector<float> scales, int heads, Vector<float> factor, Vector<float> bias, int relu,
            float threshold, Vector<Mask> mask, int period, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(sums[row] + col);
    auto shifts = load<VEC>(bias + col, bool(bias));
    float scale = (scales ? scales[heads ? row * heads + col / (width / heads) : 0] : 1.f) * (factor ? factor[0] : 1.f);
    float z[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        z[i] = values[i] * scale + shifts[i] - threshold;
        if ((relu && z[i] < 0.f) || (mask && is_zero(mask[(col + i) % period]))) z[i] = 0.f;
    }
    store(out[row] + col, z);
}

LAUNCH(256, 0)

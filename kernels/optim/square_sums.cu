// Each block's part of the sum of squares of x, whose length is 4 * quads.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) square_sums(Vector<float> partials, Vector<float> x, u32 quads) {
    wait_for_inputs();
    float sum = 0.f;
    _Pragma("unroll 4") for (i64 quad = global_thread(); quad < quads; quad += gridDim.x * 256) {
        auto values = load<4>(x + 4 * quad);
        UNROLL for (int i = 0; i < 4; i++) sum = fmaf(values[i], values[i], sum);
    }
    sum = block_sum<256>(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

LAUNCH(256, 0)

// From records to a plain matrix with aligned rows. A thread takes 16 inputs of one output, as in sparse_arrange.cu.
#include "gemm/sparse/record.cuh"

extern "C" __global__ void __launch_bounds__(4 * OUTPUTS) sparse_expand(Matrix<Out> out, Vector<Record> w, int n, int k) {
    int steps = ceil_div(k, INPUTS), band = blockIdx.x / steps, step = blockIdx.x % steps;
    int output = threadIdx.x / 4, quarter = threadIdx.x % 4, row = band * OUTPUTS + output;
    wait_for_inputs();

    Record* parts = w + i64(band) * PARTS * steps + step;
    float kept[8];
    UNROLL for (int part = 0; part < PARTS; part++) {
        Packed<T, 8> values = load<8>(parts[part * steps].values_of(output, quarter));
        UNROLL for (int i = 0; i < 8; i++) kept[i] = part ? kept[i] + values[i] : values[i];
    }
    u32 places = parts->places_of(output, quarter);
    UNROLL for (int half = 0; half < 2; half++) {
        float weights[8];
        UNROLL for (int i = 0; i < 8; i++) {
            int pair = 4 * half + i / 4 * 2, first = places >> 2 * pair & 3, second = places >> 2 * pair + 2 & 3;
            weights[i] = i % 4 == first ? kept[pair] : i % 4 == second ? kept[pair + 1] : 0.f;
        }
        if (int col = step * INPUTS + 16 * quarter + 8 * half; row < n && col < k) store(out[row] + col, weights);
    }
}

LAUNCH(4 * OUTPUTS, 0)

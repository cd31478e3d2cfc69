// From values and meta to records. A block makes the parts of one, and a thread takes 16 inputs of one output.
// Pairs are put in ascending order. Of two values that claim one place, the second is dropped.
#include "gemm/sparse/record.cuh"

extern "C" __global__ void __launch_bounds__(4 * OUTPUTS)
sparse_arrange(Vector<Record> w, Matrix<Out> values, Matrix<u16> meta, int n, int k) {
    int steps = ceil_div(k, INPUTS), band = blockIdx.x / steps, step = blockIdx.x % steps;
    int output = threadIdx.x / 4, quarter = threadIdx.x % 4, row = band * OUTPUTS + output;
    wait_for_inputs();

    float rest[8] = {};
    u32 places = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        int group = step * INPUTS / 4 + 4 * quarter + i, first = 0, second = 1;
        if (row < n && group < k / 4) {
            int byte = meta[row][group / 2] >> i % 2 * 8;
            float a = widen(values[row][2 * group]), b = widen(values[row][2 * group + 1]);
            first = byte & 3, second = byte >> 2 & 3;
            if (first == second) second ^= 1, b = 0.f;
            rest[2 * i] = first < second ? a : b, rest[2 * i + 1] = first < second ? b : a;
        }
        places |= (smaller(first, second) | larger(first, second) << 2) << 4 * i;
    }
    UNROLL for (int part = 0; part < PARTS; part++) {
        Record& record = w[(i64(band) * PARTS + part) * steps + step];
        float leading[8];
        UNROLL for (int i = 0; i < 8; i++) leading[i] = next_part(rest[i]);
        store(record.values_of(output, quarter), leading);
        record.places_of(output, quarter) = places;
    }
}

LAUNCH(4 * OUTPUTS, 0)

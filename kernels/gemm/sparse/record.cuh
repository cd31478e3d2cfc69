// 2:4 sparse weights in the order in which the tensor cores want them. Out is the caller's type and T that of the
// products: the same, or bf16 for f32, which goes as the three PARTS that add up to it.
//
// A record holds 128 outputs by 64 inputs. Records run along the inputs, then through the parts, then down the bands of outputs.
// Its outputs form panels of 16, a warp's each. Rows g and g + 8 of a panel are outputs 2 g and 2 g + 1, so that a
// lane's sums are neighbours in the result.
#pragma once
#include "lib/common.cuh"

constexpr int OUTPUTS = 128, INPUTS = 64, PARTS = sizeof(Out) == 4 ? 3 : 1;

// A lane's words for the two products that a record takes, of 32 inputs each. See lib/sparse.cuh.
struct alignas(8) Places {
    u32 words[2];
};

// 72 lines of 128 bytes.
struct Record {
    T values[64][64];  // the kept values of panels 0 to 3, and to their right those of panels 4 to 7
    Places places[8][16];

    static int entry(int lane) { return lane / 4 * 2 + lane % 2; }

    // The eight values and their 16 bits of places, for an output and 16 of the inputs.
    T* values_of(int output, int quarter) {
        return values[output % 64 / 16 * 16 + output % 16 / 2 + output % 2 * 8] + output / 64 * 32 + quarter * 8;
    }
    u16& places_of(int output, int quarter) {
        return reinterpret_cast<u16*>(places[output / 16] + entry(output % 16 / 2 * 4 + quarter % 2))[quarter / 2 * 2 + output % 2];
    }
};

// Takes the leading bits away from `rest`. Cutting cannot overflow as rounding could, and is as exact in the end.
inline float next_part(float& rest) {
    if constexpr (PARTS == 1) return rest;
    float part = __uint_as_float(__float_as_uint(rest) & 0xffff0000u);
    rest -= part;
    return part;
}

// A product goes through `steps` records for each pair of parts that matters, the smallest pairs first.
// The parts of x lie side by side.
constexpr int TERMS = PARTS * (PARTS + 1) / 2;

struct Step {
    int record, input;  // within the band, and the first column of x

    Step(int index, int steps) : record(index), input(index * INPUTS) {
        if constexpr (PARTS > 1) {
            constexpr int OF_W = 0x001012, OF_X = 0x010210;  // a digit for each pair, from the right
            int digit = index / steps * 4, step = index % steps;
            record = (OF_W >> digit & 3) * steps + step, input = ((OF_X >> digit & 3) * steps + step) * INPUTS;
        }
    }
};

// A warp's sums for the panel that begins at `output`, and for COUNT / 4 octets of tokens. Out has an even stride.
template <int COUNT>
inline void write_panel(Matrix<Out> out, const float (&sums)[COUNT], Vector<float> bias, int output, int token, int n, int m) {
    output += lane_id() / 4 * 2, token += lane_id() % 4 * 2;
    if (output >= n) return;
    bool both = output + 1 < n;
    float first = bias ? bias[output] : 0.f, second = bias && both ? bias[output + 1] : 0.f;
    Out* row = out[token] + output;
    UNROLL for (int i = 0; i < COUNT; i += 4, row += 8 * out.stride) {
        UNROLL for (int odd = 0; odd < 2; odd++) {  // a row of odd length has room for one more value
            if (2 * i + odd < m - token) store<2>(row + odd * out.stride, {sums[i + odd] + first, sums[i + 2 + odd] + second});
        }
    }
}

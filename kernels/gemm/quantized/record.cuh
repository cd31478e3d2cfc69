// Quantised weights. A panel is 32 rows, and a record holds a panel's codes for one GROUP of columns, in the order
// in which a warp needs them. A code has BITS bits, and is an e4m3 number if FLOATING.
//
// Every kernel makes an output in one way. A code less its zero is exact in 16 bits. Each group is a chain of
// mma.sync from zero, times its scale in f32, and the groups are added in ascending order.
#pragma once
#include "lib/common.cuh"
#include "lib/pairs.cuh"

constexpr int PANEL = 32, PER_BYTE = 8 / BITS, SLABS = GROUP / PER_BYTE / 16;

// A lane has four rows of the panel: lane / 4, and every eighth after it.
struct alignas(16) LaneCodes {
    u32 of_row[4];  // bytes 0, 2, 1 and 3 are columns c, c + 1, c + 8 and c + 9 of the slab, for c = lane % 4 * 2
};

struct Record {
    LaneCodes slabs[SLABS][32];  // 16 columns each; high nibbles hold the second half of the group
    Packed<float, 4> scales[8];
    u32 zeros[8];
};

// Turns the codes in the lowest bits of each half of a word into a pair of numbers.
template <class Half> struct Decoder {
    static constexpr int FRACTION = is_same<Half, bf16> ? 7 : 10, BIAS = is_same<Half, bf16> ? 127 : 15;
    static constexpr u32 BOTH = 0x10001, SIGNS = 0x8000 * BOTH;
    static constexpr u32 power_of_two(int exponent) { return (BIAS + exponent << FRACTION) * BOTH; }
    static constexpr u32 ONE = power_of_two(0), WHOLE = power_of_two(FRACTION);  // whose last bit counts 1

    u32 minus_zero;

    void set(u32 zero) {
        if constexpr (BITS <= FRACTION) minus_zero = zero * BOTH + (WHOLE | SIGNS);
        else minus_zero = pack<Half>(128.f - zero, 128.f - zero);
    }

    u32 operator()(u32 codes) const {
        if constexpr (FLOATING) {
            u32 small = (codes & 0x7f * BOTH) << FRACTION - 3;
            return fma_pairs<Half>(mask_and_flip(codes << 8, SIGNS, small), power_of_two(BIAS - 7), SIGNS);
        } else if constexpr (BITS <= FRACTION) {
            return fma_pairs<Half>(mask_and_flip(codes, ((1 << BITS) - 1) * BOTH, WHOLE), ONE, minus_zero);
        } else {  // bf16 has room for seven bits. The eighth picks -256 or -128 to add, which gives the code less 128.
            u32 low = mask_and_flip(codes, 0x7f * BOTH, WHOLE), high = mask_and_flip(codes, 0x80 * BOTH, power_of_two(8) | SIGNS);
            return fma_pairs<Half>(fma_pairs<Half>(low, ONE, high), ONE, minus_zero);
        }
    }
};

template <class E> struct HalfOf { using Type = E; };
template <> struct HalfOf<float> { using Type = bf16; };

// Two steps of 16 columns for eight tokens. An f32 goes as the three bf16 that add up to it.
struct Inputs {
    static constexpr int PARTS = sizeof(T) == 4 ? 3 : 1;
    u32 parts[PARTS][4];

    Inputs(const T* x, int stride, int first, int second) {
        int lane = lane_id();
        if constexpr (PARTS == 1) {
            load_matrices<false>(parts[0], x + lane % 8 * stride + (lane < 16 ? first : second) + lane / 8 % 2 * 8);
        } else {
            UNROLL for (int i = 0; i < 4; i++) {
                auto pair = load<2>(x + lane / 4 * stride + (i < 2 ? first : second) + i % 2 * 8 + lane % 4 * 2);
                float low = pair[0], high = pair[1];
                UNROLL for (int part = 0; part < PARTS; part++) {
                    parts[part][i] = pack<bf16>(low, high);
                    low -= unpack<bf16>(parts[part][i], 0), high -= unpack<bf16>(parts[part][i], 1);
                }
            }
        }
    }
};

// A record's share of the outputs of OCTETS times eight tokens, which lie `stride` apart in shared memory.
// Value i of an octet belongs to the lane's row i / 2 and to token lane % 4 * 2 + i % 2.
template <int OCTETS> inline void multiply(float (&shares)[OCTETS][8], const Record& record, const T* x, int stride) {
    using Half = HalfOf<T>::Type;
    auto column = [](int step) { return 16 * (step / PER_BYTE + step % PER_BYTE * SLABS); };
    u32 zeros = record.zeros[lane_id() / 4];
    Decoder<Half> decoders[4];
    UNROLL for (int row = 0; row < 4; row++) decoders[row].set(zeros >> 8 * row & 0xff);
    UNROLL for (int i = 0; i < 8 * OCTETS; i++) shares[i / 8][i % 8] = 0.f;

    UNROLL for (int step = 0; step < GROUP / 16; step += 2) {
        u32 weights[2][8];
        UNROLL for (int s = 0; s < 2; s++) {
            LaneCodes codes = record.slabs[(step + s) / PER_BYTE][lane_id()];
            UNROLL for (int i = 0; i < 8; i++) {
                int row = i / 4 * 2 + i % 2;
                weights[s][i] = decoders[row](codes.of_row[row] >> (i / 2 % 2 * 8 + s % PER_BYTE * 4));
            }
        }
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            Inputs inputs(x + 8 * octet * stride, stride, column(step), column(step + 1));
            UNROLL for (int part = 0; part < Inputs::PARTS; part++)
                UNROLL for (int i = 0; i < 4; i++)
                    mma_16x8x16<Half>(shares[octet] + i % 2 * 4, weights[i / 2] + i % 2 * 4, inputs.parts[part] + i / 2 * 2);
        }
    }
    Packed<float, 4> scales = record.scales[lane_id() / 4];
    UNROLL for (int i = 0; i < 8 * OCTETS; i++) shares[i / 8][i % 8] *= scales[i % 8 / 2];
}

// By COPIERS neighbouring threads.
template <int COPIERS> inline void fetch(Record& to, const Record& from) {
    UNROLL for (int first = 0; first < sizeof(Record); first += 16 * COPIERS) {
        int byte = first + threadIdx.x % COPIERS * 16;
        if (byte < sizeof(Record)) copy_async(reinterpret_cast<u8*>(&to) + byte, reinterpret_cast<const u8*>(&from) + byte);
    }
}

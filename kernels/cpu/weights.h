// The forms of a weight matrix. Each reads four rows side by side, as f32: `read(rows, first, end, use)` calls
// `use(column, vectors)` for ascending columns, and meanwhile prefetches later rows in the order in which they lie.
#pragma once
#include "kernel.h"

constexpr Int SPAN = 768;  // the most columns in one `read`: four rows of them stay in the L1 cache, and whole groups fit
constexpr Int AHEAD = 4096;  // bytes that are prefetched beyond the four rows

template <class T>
struct Dense {
  Matrix<T> values;

  static constexpr bool WHOLE_VECTORS = false;

  INLINE void read(const Int (&rows)[4], Int first, Int end, auto use) const {
    const T* ahead = values[rows[0] + 4] + AHEAD / sizeof(T);
    for (Int k = first; k < end; k += LANES) {
      Vec w[4];
      UNROLL for (int r = 0; r < 4; r++) {
        w[r] = load(values[rows[r]] + k, end - k);
        if (r * LANES * sizeof(T) % 64 == 0) __builtin_prefetch(ahead + 4 * k + r * LANES);
      }
      use(k, w);
    }
  }
};

enum class Format { INT8, FP8, INT4 };

INLINE Vec from_e4m3(Words code) {
  Words size = code & 127;
  Vec subnormal = __builtin_convertvector(Vector<int>(size), Vec) * 0x1p-9f;
  Vec magnitude = size < 8 ? subnormal : Vec((size << 20) + (120 << 23));
  return Vec(Words(magnitude) | (code & 128) << 24);
}

// The whole numbers from -255 up. Loading them is cheaper than converting them.
constexpr struct Ramp {
  float values[256 + LANES];
  constexpr Ramp() {
    for (int i = 0; i < 256 + LANES; i++) values[i] = i - 255;
  }
} RAMP;

template <Format FORMAT>
struct Quantized {
  Matrix<u8> codes;
  Floats scales;
  Matrix<u8> zeros;
  Int group_size;

  static constexpr bool WHOLE_VECTORS = true;
  // Of int4, the low nibbles hold a group's first half, and the high ones its second.
  static constexpr int PARTS = FORMAT == Format::INT4 ? 2 : 1;

  INLINE void read(const Int (&rows)[4], Int first, Int end, auto use) const {
    if (group_size == 128) read_groups<128>(rows, first, end, use);
    else if (group_size == 64) read_groups<64>(rows, first, end, use);
    else read_groups<32>(rows, first, end, use);
  }

  template <int SIZE>
  INLINE void read_groups(const Int (&rows)[4], Int first, Int end, auto use) const {
    constexpr int BYTES = SIZE / PARTS;
    const u8* from[4];
    UNROLL for (int r = 0; r < 4; r++) from[r] = codes[rows[r]];

    const u8* ahead = codes[rows[0] + 4] + AHEAD;
    __builtin_prefetch(scales[rows[0] + 4] + AHEAD / BYTES);
    __builtin_prefetch(scales[rows[0] + 4] + AHEAD / BYTES + LINE);
    __builtin_prefetch(zeros[rows[0] + 4] + AHEAD / BYTES);
    for (Int group = u32(first) / SIZE; group < u32(end) / SIZE; group++) {
      float scale[4];
      u8 zero[4];
      UNROLL for (int r = 0; r < 4; r++) scale[r] = scales[rows[r]][group], zero[r] = zeros[rows[r]][group];
      UNROLL for (int column = 0; column < SIZE; column += LANES) {
        if (column % (16 * PARTS) == 0) __builtin_prefetch(ahead + 4 * (group * BYTES + column / PARTS));
        Vec w[4];
        UNROLL for (int r = 0; r < 4; r++) {
          Words code = __builtin_convertvector(load(from[r] + group * BYTES + column % BYTES), Words);
          w[r] = weights_of(column < BYTES ? code : code >> 4, scale[r], zero[r]);
        }
        use(group * SIZE + column, w);
      }
    }
  }

  // int4 ignores all but the low nibble.
  static INLINE Vec weights_of(Words code, Vec scale, u8 zero) {
    if (FORMAT == Format::FP8) return from_e4m3(code) * scale;
    const float* levels = RAMP.values + 255 - zero;  // code - zero, for each code in turn
#ifdef __AVX512F__
    if (FORMAT == Format::INT4) return __builtin_ia32_permvarsf512(load(levels) * scale, Vector<int>(code));
#endif
    Vec offset = levels[0] * scale;
    return __builtin_convertvector(Vector<int>(FORMAT == Format::INT4 ? code & 15 : code), Vec) * scale + offset;
  }
};

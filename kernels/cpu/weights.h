// The forms of a weight matrix. Each reads four rows side by side, as f32: `read(rows, first, end, use)` calls
// `use(column, vectors)` for ascending columns, and meanwhile prefetches the next four rows.
#pragma once
#include "kernel.h"

template <class T>
struct Dense {
  Matrix<T> values;

  static constexpr bool WHOLE_VECTORS = false;

  INLINE void read(const Int (&rows)[4], Int first, Int end, auto use) const {
    for (Int k = first; k < end; k += LANES) {
      Vec w[4];
      UNROLL for (int r = 0; r < 4; r++) {
        w[r] = load(values[rows[r]] + k, end - k);
        __builtin_prefetch(values[rows[r]] + k + 4 * values.stride);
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
    Int bytes = group_size / PARTS;
    for (Int group = first >> __builtin_ctzll(group_size); group * group_size < end; group++) {
      const u8* from[4];
      float scale[4], offset[4];
      UNROLL for (int r = 0; r < 4; r++) {
        from[r] = codes[rows[r]] + group * bytes;
        scale[r] = scales[rows[r]][group];
        offset[r] = -scale[r] * zeros[rows[r]][group];
        UNROLL for (int line = 0; line < 2 / PARTS; line++) __builtin_prefetch(from[r] + 8 * codes.stride + 64 * line);
      }
      UNROLL for (int part = 0; part < PARTS; part++) {
        for (Int i = 0; i < bytes; i += LANES) {
          Vec w[4];
          UNROLL for (int r = 0; r < 4; r++) {
            Words code = __builtin_convertvector(load(from[r] + i), Words);
            if (FORMAT == Format::INT4) code = part ? code >> 4 : code & 15;
            if (FORMAT == Format::FP8) w[r] = from_e4m3(code) * scale[r];
            else w[r] = __builtin_convertvector(Vector<int>(code), Vec) * scale[r] + offset[r];
          }
          use(group * group_size + part * bytes + i, w);
        }
      }
    }
  }
};

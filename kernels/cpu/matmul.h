// The product of two matrices that are given as functions, for backward passes.
#pragma once
#include "kernel.h"

// `a(row, k)` is a number, and `b(k, column, n)` the vector from that column on. `add(row, column, n, vector)` takes the
// product in parts. A panel of b stays in the L1 cache, and a tile of the product in registers. The columns that fill no
// tile go in narrower ones.
template <int WIDE = LANES == 16 ? 4 : 2>
void matmul(Int height, Int width, Int depth, auto a, auto b, auto add, Int left = 0) {
  constexpr int DEPTH = 256 / WIDE, TILE = 6;
  Vec panel[DEPTH][WIDE];
  for (; left + (WIDE - 1) * LANES < width; left += WIDE * LANES) {
    for (Int first = 0; first < depth; first += DEPTH) {
      Int count = min(DEPTH, depth - first);
      for (Int k = 0; k < count; k++) {
        UNROLL for (int v = 0; v < WIDE; v++) panel[k][v] = b(first + k, left + v * LANES, width - left - v * LANES);
      }
      for (Int top = 0; top < height; top += TILE) {
        Vec tile[TILE][WIDE] = {};
        for (Int k = 0; k < count; k++) {
          UNROLL for (int r = 0; r < TILE; r++) {
            float factor = a(min(top + r, height - 1), first + k);
            UNROLL for (int v = 0; v < WIDE; v++) tile[r][v] += factor * panel[k][v];
          }
        }
        UNROLL for (int r = 0; r < TILE; r++) {
          if (top + r >= height) break;
          UNROLL for (int v = 0; v < WIDE; v++) add(top + r, left + v * LANES, width - left - v * LANES, tile[r][v]);
        }
      }
    }
  }
  if constexpr (WIDE > 1) matmul<WIDE / 2>(height, width, depth, a, b, add, left);
}

// These make arguments of `matmul` from anything whose `[]` gives a row.
INLINE auto numbers(const auto& m) { return [&m](Int row, Int k) { return m[row][k]; }; }
INLINE auto numbers_transposed(const auto& m) { return [&m](Int row, Int k) { return m[k][row]; }; }
INLINE auto vectors(const auto& m) { return [&m](Int k, Int column, Int n) { return load(m[k] + column, n); }; }

INLINE auto vectors_transposed(const auto& m) {
  return [&m](Int k, Int column, Int n) {
    Vec lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = m[column + min(lane, n - 1)][k];
    return lanes;
  };
}

// With `scales`, each row is multiplied by its own first.
INLINE auto added_to(auto& m, const float* scales = nullptr) {
  return [&m, scales](Int row, Int column, Int n, Vec part) {
    add_to(m[row] + column, scales ? scales[row] * part : part, n);
  };
}

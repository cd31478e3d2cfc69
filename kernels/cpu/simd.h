// Vectors of f32 in Clang's portable notation, and the functions that kernels need of them. There is no libm.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

using Int = long long;
using u8 = unsigned char;
using u32 = unsigned;

#ifdef __AVX512F__
constexpr Int LANES = 16;
#else
constexpr Int LANES = 8;  // one register of AVX2, or two of NEON
#endif

constexpr Int LINE = 16;  // floats in a cache line

template <class T, Int N = LANES>
using Vector = T __attribute__((ext_vector_type(N)));
using Vec = Vector<float>;
using Words = Vector<u32>;
using Quad = Vector<float, 4>;

struct bf16 {
  unsigned short bits;
};

INLINE Int min(Int a, Int b) { return a < b ? a : b; }
INLINE Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

INLINE Vector<int> lane_numbers() {
  Vector<int> numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE Vector<bool> first_lanes(Int count) {
  return __builtin_convertvector(lane_numbers() < int(count), Vector<bool>);
}

// Loads and stores touch only the first `count` values, if those are fewer than a vector. The other lanes read as 0.
template <class T>
INLINE Vector<T> load(const T* from, Int count = LANES) {
  Vector<T> values = 0;
  if (count < LANES) [[unlikely]] return __builtin_masked_load(first_lanes(count), from, values);
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

INLINE Vec load(const bf16* from, Int count = LANES) {
  return Vec(__builtin_convertvector(load(&from->bits, count), Words) << 16);
}

INLINE void store(float* to, Vec values, Int count = LANES) {
  if (count < LANES) [[unlikely]] return __builtin_masked_store(first_lanes(count), values, to);
  __builtin_memcpy(to, &values, sizeof values);
}

INLINE void add_to(float* to, Vec values, Int count = LANES) { store(to, load(to, count) + values, count); }

INLINE Vector<float, 8> fold(Vector<float, 8> x) { return x; }
INLINE Vector<float, 8> fold(Vector<float, 16> x) { return x.lo + x.hi; }

INLINE Quad load_quad(const float* from, Int count) {
  Quad values;
  if (count < 4) [[unlikely]] return fold(load(from, count)).lo;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(float* to, Quad values, Int count) {
  if (count >= 4) return (void)__builtin_memcpy(to, &values, sizeof values);
  UNROLL for (int i = 0; i < 3; i++) {
    if (i < count) to[i] = values[i];
  }
}

inline void clear(float* to, Int count) { __builtin_memset(to, 0, count * sizeof(float)); }

// A null source reads as zeros.
inline void copy(float* to, const float* from, Int count) {
  if (!from) clear(to, count);
  else if (to != from) __builtin_memcpy(to, from, count * sizeof(float));
}

INLINE Vector<float, 8> add_pairs(Vector<float, 8> a, Vector<float, 8> b) {
  return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
         __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// The sum of each of four vectors. All four add their lanes in the same order.
INLINE Quad sums(const Vec (&x)[4]) {
  auto halves = add_pairs(add_pairs(fold(x[0]), fold(x[1])), add_pairs(fold(x[2]), fold(x[3])));
  return halves.lo + halves.hi;
}

INLINE float sum(Vec x) {
  Quad four = fold(x).lo + fold(x).hi;
  return (four.x + four.z) + (four.y + four.w);
}

inline float dot(const float* a, const float* b, Int count) {
  Vec total = 0;
  for (Int i = 0; i < count; i += LANES) total += load(a + i, count - i) * load(b + i, count - i);
  return sum(total);
}

// These two keep a NaN in `x`.
INLINE Vec at_least(Vec x, Vec low) { return x < low ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return x > high ? high : x; }

// 2^n e^r, with Taylor's series for |r| <= ln(2) / 2.
INLINE Vec exp(Vec x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves n, with the exponent's bias, in the low bits
  x = at_most(at_least(x, -87.f), 88.f);
  Vec biased = x * 1.44269504f + ROUNDER, n = biased - ROUNDER;
  Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * Vec(Words(biased) << 23);
}

// For x from 0 to 1, as 2 atanh(x / (2 + x)).
INLINE Vec log1p(Vec x) {
  Vec s = x / (2 + x), series = 0;
  UNROLL for (int power = 15; power > 0; power -= 2) series = series * (s * s) + 2.f / power;
  return s * series;
}

// For x of at least 1.
inline float log(float x) {
  if (x != x) return x;
  u32 bits = __builtin_bit_cast(u32, x);
  float mantissa = __builtin_bit_cast(float, (bits & 0x7fffff) | 0x3f800000);
  return (int(bits >> 23) - 127) * 0.693147181f + log1p(mantissa - 1)[0];
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }
INLINE Vec silu(Vec x) { return x * sigmoid(x); }
INLINE Vec softplus(Vec x) { return at_least(x, 0.f) + log1p(exp(-__builtin_elementwise_abs(x))); }
INLINE Vec tanh(Vec x) { return 2 * sigmoid(2 * x) - 1; }

INLINE Vec silu_slope(Vec x) {
  Vec s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

struct Turn {
  Vec cos, sin;
};

// Of an angle in whole turns, from Taylor's series for half of it.
INLINE Turn turn_by(Vec turns) {
  Vec half = (turns - __builtin_elementwise_roundeven(turns)) * 3.14159265f, cos = 1, sin = 1;
  UNROLL for (int power = 12; power > 0; power -= 2) {
    cos = 1 - cos * (half * half) * (1.f / (power * (power - 1)));
    sin = 1 - sin * (half * half) * (1.f / (power * (power + 1)));
  }
  sin *= half;
  return {1 - 2 * sin * sin, 2 * sin * cos};
}

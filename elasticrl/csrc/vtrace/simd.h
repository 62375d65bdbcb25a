// Vectors of floats, as wide as the compiler's flags allow (GCC's and Clang's vector extensions).
// All of it has internal linkage, so that the linker cannot mix up the instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

constexpr float kInfinity = __builtin_inff();

template <int... lane>
constexpr Ints number_lanes(std::integer_sequence<int, lane...>) {
  return Ints{lane...};
}
constexpr Ints kLaneNumbers = number_lanes(EachLane{});

inline Floats splat(float x) { return x - Floats{}; }

// How many lanes `remaining` elements fill.
inline int lanes_for(int64_t remaining) { return remaining < kLanes ? remaining : kLanes; }

inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

// These two touch only the first `count` floats of memory.
inline Floats load(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(kLaneNumbers < count));
#else
  auto lane = [=](int i) { return i < count ? from[i] : 0.0f; };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
#endif
}

inline void store(float* to, Floats x, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __m256i(kLaneNumbers < count), x);
#else
  for (int i = 0; i < kLanes; ++i)
    if (i < count) to[i] = x[i];
#endif
}

// The vector whose lane i is element(i).
template <typename Element, int... lane>
inline Floats assemble(Element element, std::integer_sequence<int, lane...>) {
  return Floats{element(lane)...};
}

// Likewise, but only the first `count` lanes are asked for.
template <typename Element>
inline Floats gather(int count, Element element) {
  if (count == kLanes) return assemble(element, EachLane{});
  float lanes[kLanes] = {};
#pragma GCC unroll 1  // Unrolled, this rare case takes the common one's registers.
  for (int i = 0; i < count; ++i) lanes[i] = element(i);
  return load(lanes);
}

// Both keep a NaN in x.
inline Floats at_most(Floats x, Floats bound) { return bound < x ? bound : x; }
inline Floats at_least(Floats x, Floats bound) {
#if defined(__AVX512F__)  // With a constant bound, the plain form may take two instructions.
  return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

// The even (first = 0) or odd (first = 1) lanes of a, then those of b.
template <int first, int... lane>
inline Floats alternate_lanes(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (first + 2 * lane)...);
#else
  return __builtin_shuffle(a, b, Ints{(first + 2 * lane)...});
#endif
}

// Lane i of the result combines the lanes of vectors[i]: far cheaper than one reduction each.
template <int count = kLanes, typename Combine>
inline Floats reduce_each(const Floats* vectors, Combine combine) {
  if constexpr (count == 1) {
    return vectors[0];
  } else {
    Floats a = reduce_each<count / 2>(vectors, combine);
    Floats b = reduce_each<count / 2>(vectors + count / 2, combine);
    return combine(alternate_lanes<0>(a, b, EachLane{}), alternate_lanes<1>(a, b, EachLane{}));
  }
}

// Raises x to the point where `exp_floored` gives exactly 0. A masked logit is then finite, and
// its p log p is 0.
inline Floats floored(Floats x) { return at_least(x, splat(-88.0f)); }

// e^x for floored x <= 0, as 2^n 2^f with |f| <= 1/2. The polynomial is the minimax fit to 2^f
// that is exact at 0 (relative error 1e-7), evaluated in pairs to shorten the dependency chain.
inline Floats exp_floored(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves the biased exponent in the lowest bits.
  constexpr float kRounder = 12582912.0f + 127.0f, kLog2E = 1.44269504f;
  Floats rounded = x * kLog2E + kRounder;
  Floats f = x * kLog2E - (rounded - kRounder), f2 = f * f;
  Floats low = f * 0.693146978f + 1.0f;
  Floats middle = f * 0.0555073374f + 0.240222421f;
  Floats high = f * 0.00132647269f + 0.00967151266f;
  return ((high * f2 + middle) * f2 + low) * Floats(Bits(rounded) << 23);
}

inline Floats exp_any(Floats x) {
  Floats small = exp_floored(floored(x > 0 ? -x : x));
  return x > 0 ? 1.0f / small : small;
}

// ln x for x >= 1, as n ln 2 + 2 atanh((m - 1) / (m + 1)) with m within a factor sqrt(2) of 1.
inline Floats log_of_sum(Floats x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  Bits n = (Bits(x) - kSqrtHalf) >> 23;
  Floats m = Floats(Bits(x) - (n << 23));
  Floats s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  Floats series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  Floats result = __builtin_convertvector(Ints(n), Floats) * 0.693147181f + s * series;
  return x == x ? result : x;
}

}  // namespace

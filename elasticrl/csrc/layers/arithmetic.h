// Row sums, activations and the LSTM cell, as plain loops for the compiler to vectorise.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE inline __attribute__((always_inline))

namespace layers {

// e^x - 1 to about 1e-7, relative, for |x| <= 40; level beyond that. NaN stays NaN.
INLINE float exp_minus_one(float x) {
  x = x < -40.f ? -40.f : x;
  x = x > 40.f ? 40.f : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits.
  const float shifted = x * 1.44269504f + 12582912.f;
  const float n = shifted - 12582912.f;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail));
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float two_to_n;
  std::memcpy(&two_to_n, &bits, sizeof bits);
  return two_to_n * series + (two_to_n - 1.f);
}

INLINE float sigmoid(float x) { return 1.f / (2.f + exp_minus_one(-x)); }

INLINE float tanh(float x) {
  const float e = exp_minus_one(2.f * x);
  return e / (e + 2.f);
}

VECTORISED inline void elu(float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const float below_zero = exp_minus_one(values[i]);
    values[i] = values[i] > 0.f ? values[i] : below_zero;
  }
}

VECTORISED inline void relu(float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] = values[i] < 0.f ? 0.f : values[i];
}

VECTORISED inline void tanh_all(float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] = tanh(values[i]);
}

VECTORISED inline void tanh_backward(float* __restrict d, const float* __restrict result,
                                     size_t count) {
  for (size_t i = 0; i < count; ++i) d[i] *= 1.f - result[i] * result[i];
}

// The option under which `uniform`, from 0 to 1, falls when their probabilities lie end to end.
// One with a logit of -inf is chosen only if there is no other, even beside a NaN.
inline int64_t choose(const float* logits, size_t count, float uniform, float* weights) {
  const float largest = *std::max_element(logits, logits + count);
  double left = 0;
  for (size_t i = 0; i < count; ++i) left += weights[i] = std::exp(logits[i] - largest);
  left *= uniform;
  size_t chosen = 0;
  while (chosen + 1 < count && logits[chosen] == -INFINITY) ++chosen;
  for (size_t i = 0; i < count && left >= 0; left -= weights[i++])
    if (weights[i] > 0) chosen = i;
  return chosen;
}

// rows[n] (+)= the sum over j of table[index[n, j]].
VECTORISED inline void gather(float* __restrict rows, const float* __restrict table,
                              const int32_t* index, size_t count, size_t terms, size_t width,
                              bool add) {
  for (size_t n = 0; n < count; ++n, rows += width) {
    for (size_t j = 0; j < terms; ++j) {
      const float* source = table + *index++ * width;
      const bool keep = add || j > 0;
      for (size_t i = 0; i < width; ++i) rows[i] = keep ? rows[i] + source[i] : source[i];
    }
  }
}

// table[index[n, j]] += rows[n], for every j.
VECTORISED inline void scatter(const float* __restrict rows, float* __restrict table,
                               const int32_t* index, size_t count, size_t terms, size_t width) {
  for (size_t n = 0; n < count; ++n, rows += width) {
    for (size_t j = 0; j < terms; ++j) {
      float* target = table + *index++ * width;
      for (size_t i = 0; i < width; ++i) target[i] += rows[i];
    }
  }
}

// One lane, one step. `gates` (input, forget, candidate, output) arrive as the input's projection
// and leave activated. Where `done`, the earlier state and its projection count as zero.
VECTORISED inline void lstm_cell(float* __restrict gates, const float* __restrict recurrent,
                                 const float* __restrict earlier_cell, bool done,
                                 float* __restrict cell, float* __restrict hidden, size_t width) {
  if (!done)
    for (size_t i = 0; i < 4 * width; ++i) gates[i] += recurrent[i];
  float *input = gates, *forget = input + width, *candidate = forget + width;
  float* output = candidate + width;
  for (size_t i = 0; i < 2 * width; ++i) gates[i] = sigmoid(gates[i]);
  for (size_t i = 0; i < width; ++i) candidate[i] = tanh(candidate[i]);
  for (size_t i = 0; i < width; ++i) output[i] = sigmoid(output[i]);
  for (size_t i = 0; i < width; ++i) cell[i] = input[i] * candidate[i];
  if (!done)
    for (size_t i = 0; i < width; ++i) cell[i] += forget[i] * earlier_cell[i];
  for (size_t i = 0; i < width; ++i) hidden[i] = output[i] * tanh(cell[i]);
}

// The same step backwards. `d_cell` arrives for `cell` and leaves for `earlier_cell`.
VECTORISED inline void lstm_cell_backward(const float* __restrict gates,
                                          const float* __restrict earlier_cell,
                                          const float* __restrict cell, bool done,
                                          const float* __restrict d_hidden,
                                          float* __restrict d_cell, float* __restrict d_gates,
                                          size_t width) {
  const float *input = gates, *forget = input + width, *candidate = forget + width;
  const float* output = candidate + width;
  for (size_t i = 0; i < width; ++i) {
    const float squashed = tanh(cell[i]);
    d_cell[i] += d_hidden[i] * output[i] * (1.f - squashed * squashed);
    d_gates[3 * width + i] = d_hidden[i] * squashed * output[i] * (1.f - output[i]);
  }
  for (size_t i = 0; i < width; ++i)
    d_gates[i] = d_cell[i] * candidate[i] * input[i] * (1.f - input[i]);
  for (size_t i = 0; i < width; ++i)
    d_gates[2 * width + i] = d_cell[i] * input[i] * (1.f - candidate[i] * candidate[i]);
  if (done) {
    std::fill_n(d_gates + width, width, 0.f);
    std::fill_n(d_cell, width, 0.f);
    return;
  }
  for (size_t i = 0; i < width; ++i) {
    d_cell[i] *= forget[i];
    d_gates[width + i] = d_cell[i] * earlier_cell[i] * (1.f - forget[i]);
  }
}

}  // namespace layers

// Matrix products that are too small to repay a call of a library.
#pragma once

#include <algorithm>
#include <cstddef>
#include <new>
#include <vector>

#include "arithmetic.h"

namespace layers {

// The rows of `right` and `total` are padded to a multiple of this, the widest vector.
constexpr size_t kPadding = 16;
// So many rows at a time stay in the nearest cache.
constexpr size_t kBlock = 64;

inline size_t padded(size_t width) { return (width + kPadding - 1) / kPadding * kPadding; }

// A vector that straddles two cache lines takes twice as long to load.
template <typename Value>
struct Aligned {
  using value_type = Value;
  static constexpr std::align_val_t kAlignment{4 * kPadding};
  Value* allocate(size_t count) {
    return static_cast<Value*>(::operator new(count * sizeof(Value), kAlignment));
  }
  void deallocate(Value* values, size_t) { ::operator delete(values, kAlignment); }
  bool operator==(const Aligned&) const { return true; }
  bool operator!=(const Aligned&) const { return false; }
};
using Buffer = std::vector<float, Aligned<float>>;

inline void copy_rows(const float* from, size_t from_pitch, float* to, size_t to_pitch, size_t rows,
                      size_t columns) {
  for (size_t r = 0; r < rows; ++r) std::copy_n(from + r * from_pitch, columns, to + r * to_pitch);
}

// `from` is [rows, columns]. A band of it at a time, so that whole cache lines are written.
inline void transpose(const float* from, size_t from_pitch, float* to, size_t to_pitch, size_t rows,
                      size_t columns) {
  size_t first = 0;
  for (; first + kPadding <= rows; first += kPadding)
    for (size_t c = 0; c < columns; ++c)
      for (size_t r = 0; r < kPadding; ++r)
        to[c * to_pitch + first + r] = from[(first + r) * from_pitch + c];
  for (; first < rows; ++first)
    for (size_t c = 0; c < columns; ++c) to[c * to_pitch + first] = from[first * from_pitch + c];
}

// total[rows, columns] += left[rows, depth] right[depth, columns]. `left` may have any strides.
struct Product {
  float* total;
  const float *left, *right;
  size_t rows, columns, depth, left_row_stride, left_depth_stride;
};

namespace detail {

template <size_t lanes>
struct Vector {
  typedef float Type __attribute__((vector_size(4 * lanes), aligned(4), may_alias));
};

// A tile of the total stays in registers for the whole depth.
template <size_t lanes, size_t rows, size_t vectors>
INLINE void add_tile(const Product& p, size_t row, size_t column) {
  using Floats = typename Vector<lanes>::Type;
  auto total = [&](size_t r) { return p.total + (row + r) * p.columns + column; };
  Floats sums[rows][vectors];
  for (size_t r = 0; r < rows; ++r)
    for (size_t v = 0; v < vectors; ++v) sums[r][v] = reinterpret_cast<Floats*>(total(r))[v];
  const float *left = p.left + row * p.left_row_stride, *right = p.right + column;
  for (size_t k = 0; k < p.depth; ++k, left += p.left_depth_stride, right += p.columns)
    for (size_t r = 0; r < rows; ++r)
      for (size_t v = 0; v < vectors; ++v)
        sums[r][v] += left[r * p.left_row_stride] * reinterpret_cast<const Floats*>(right)[v];
  for (size_t r = 0; r < rows; ++r)
    for (size_t v = 0; v < vectors; ++v) reinterpret_cast<Floats*>(total(r))[v] = sums[r][v];
}

// Takes the rows from `row` on in tiles of `rows`, and the rest in a lower one.
template <size_t lanes, size_t rows, size_t vectors>
INLINE void add_strip(const Product& p, size_t row, size_t column) {
  for (; row + rows <= p.rows; row += rows) add_tile<lanes, rows, vectors>(p, row, column);
  if constexpr (rows > 1) add_strip<lanes, rows - 1, vectors>(p, row, column);
}

// Takes the columns from `column` on in strips of `vectors`, and the rest in narrower ones.
template <size_t lanes, size_t vectors>
INLINE void add_strips(const Product p, size_t column = 0) {
  for (; column + lanes * vectors <= p.columns; column += lanes * vectors)
    add_strip<lanes, 6, vectors>(p, 0, column);
  if constexpr (vectors > 1) add_strips<lanes, vectors / 2>(p, column);
}

#ifdef __x86_64__
__attribute__((target("avx512f,fma"))) inline void add_avx512(Product p) { add_strips<16, 4>(p); }
__attribute__((target("avx2,fma"))) inline void add_avx2(Product p) { add_strips<8, 2>(p); }
#endif

}  // namespace detail

inline void add(Product p) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return detail::add_avx512(p);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return detail::add_avx2(p);
#endif
  detail::add_strips<4, 2>(p);
}

}  // namespace layers

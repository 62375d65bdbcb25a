// Each instruction set's product against three loops, on whole numbers, so that both are exact.
#include <cstdio>
#include <cstdlib>

#include "product.h"

using namespace layers;

Buffer drawn(size_t count) {
  Buffer values(count);
  for (float& value : values) value = std::rand() % 9 - 4;
  return values;
}

void check(const char* name, void (*add)(Product)) {
  const size_t depth = 7;
  for (size_t rows = 1; rows < 15; ++rows)
    for (size_t columns = kPadding; columns < 9 * kPadding; columns += kPadding) {
      Buffer left = drawn(rows * depth), right = drawn(depth * columns);
      Buffer total = drawn(rows * columns), expected = total;
      for (size_t r = 0; r < rows; ++r)
        for (size_t c = 0; c < columns; ++c)
          for (size_t k = 0; k < depth; ++k)
            expected[r * columns + c] += left[k * rows + r] * right[k * columns + c];
      add({total.data(), left.data(), right.data(), rows, columns, depth, 1, rows});
      if (total != expected) std::exit(1);
    }
  std::puts(name);
}

int main() {
  if (__builtin_cpu_supports("avx512f")) check("AVX-512", detail::add_avx512);
  if (__builtin_cpu_supports("avx2")) check("AVX2", detail::add_avx2);
  check("portable", [](Product p) { detail::add_strips<4, 2>(p); });
}

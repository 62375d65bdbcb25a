// A convolution over patches that are lists of rows of a table, one row for each tap of the kernel.
// Patches share most of their rows, so each tap multiplies only the distinct rows that it meets.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "arithmetic.h"
#include "product.h"

namespace layers {

struct Patches {
  const float* table;    // [table_rows, channels]
  const int32_t* index;  // [count, taps]
  size_t table_rows, count;
};

class Convolution {
 public:
  // `weight` is [outputs, taps, channels], and is copied. `outputs` is a multiple of kPadding.
  Convolution(const float* weight, const float* bias, size_t outputs, size_t taps, size_t channels)
      : outputs(outputs), taps(taps), channels(channels), bias_(bias, bias + outputs),
        transposed_(taps * channels * outputs) {
    transpose(weight, taps * channels, transposed_.data(), outputs, outputs, taps * channels);
  }

  const size_t outputs, taps, channels;

  void forward(Patches patches, float* y) const {
    copy_rows(bias_.data(), 0, y, outputs, patches.count, outputs);
    Tap tap(patches, taps, channels);
    Buffer products;
    for (size_t k = 0; k < taps; ++k) {
      tap.read(k);
      products.assign(tap.rows.size() * outputs, 0.f);
      for (size_t first = 0; first < tap.rows.size(); first += kBlock) {
        const size_t rows = tap.load(first);
        add({&products[first * outputs], tap.block.data(), &transposed_[k * channels * outputs],
             rows, outputs, channels, padded(channels), 1});
      }
      gather(y, products.data(), tap.places.data(), patches.count, 1, outputs, true);
    }
  }

  // Adds to `d_table`, which may be null, and overwrites `d_weight`.
  void backward(Patches patches, const float* weight, const float* d_y, float* d_table,
                float* d_weight) const {
    const size_t width = padded(channels), pitch = taps * channels;
    Tap tap(patches, taps, channels);
    Buffer d_products, slice(outputs * width), d_slice, d_block;
    for (size_t k = 0; k < taps; ++k) {
      tap.read(k);
      d_products.assign(tap.rows.size() * outputs, 0.f);
      scatter(d_y, d_products.data(), tap.places.data(), patches.count, 1, outputs);
      if (d_table) copy_rows(weight + k * channels, pitch, slice.data(), width, outputs, channels);
      d_slice.assign(outputs * width, 0.f);
      for (size_t first = 0; first < tap.rows.size(); first += kBlock) {
        const size_t rows = tap.load(first);
        const float* d = &d_products[first * outputs];
        add({d_slice.data(), d, tap.block.data(), outputs, width, rows, 1, outputs});
        if (!d_table) continue;
        d_block.assign(rows * width, 0.f);
        add({d_block.data(), d, slice.data(), rows, width, outputs, outputs, 1});
        for (size_t r = 0; r < rows; ++r)
          scatter(&d_block[r * width], d_table, &tap.rows[first + r], 1, 1, channels);
      }
      copy_rows(d_slice.data(), width, d_weight + k * channels, pitch, outputs, channels);
    }
  }

 private:
  // The distinct rows of the table that one tap meets, and each patch's place among them.
  class Tap {
   public:
    Tap(Patches patches, size_t taps, size_t channels)
        : places(patches.count), block(kBlock * padded(channels)), patches_(patches), taps_(taps),
          channels_(channels), place_of_row_(patches.table_rows, -1) {}

    std::vector<int32_t> rows, places;
    Buffer block;

    void read(size_t tap) {
      for (int32_t row : rows) place_of_row_[row] = -1;
      rows.clear();
      for (size_t n = 0; n < patches_.count; ++n) {
        const int32_t row = patches_.index[n * taps_ + tap];
        if (place_of_row_[row] < 0) {
          place_of_row_[row] = static_cast<int32_t>(rows.size());
          rows.push_back(row);
        }
        places[n] = place_of_row_[row];
      }
    }

    // Copies the rows from `first` on into `block`, and says how many there were.
    size_t load(size_t first) {
      const size_t count = std::min(kBlock, rows.size() - first);
      for (size_t r = 0; r < count; ++r)
        std::copy_n(patches_.table + rows[first + r] * channels_, channels_,
                    &block[r * padded(channels_)]);
      return count;
    }

   private:
    const Patches patches_;
    const size_t taps_, channels_;
    std::vector<int32_t> place_of_row_;
  };

  Buffer bias_, transposed_;
};

}  // namespace layers

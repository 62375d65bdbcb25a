// A whole tanh MLP, forwards and backwards, on a block of rows at a time, which stays in cache.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "arithmetic.h"
#include "product.h"

namespace layers {

class Perceptron {
 public:
  struct Layer {
    size_t inputs, outputs, padded_inputs, padded_outputs;
    bool has_tanh;
    // [outputs, padded_inputs], [inputs, padded_outputs] and [padded_outputs]. Padding is zero.
    Buffer weight, transposed, bias;
  };

  // `weight` is [outputs, inputs], and is copied.
  void append(const float* weight, const float* bias, size_t inputs, size_t outputs, bool tanh) {
    Layer layer{inputs, outputs, padded(inputs), padded(outputs), tanh, {}, {}, {}};
    layer.weight.resize(outputs * layer.padded_inputs);
    layer.transposed.resize(inputs * layer.padded_outputs);
    layer.bias.resize(layer.padded_outputs);
    copy_rows(weight, inputs, layer.weight.data(), layer.padded_inputs, outputs, inputs);
    transpose(weight, inputs, layer.transposed.data(), layer.padded_outputs, outputs, inputs);
    std::copy_n(bias, outputs, layer.bias.data());
    kept_width_ += layer.padded_outputs;
    widest_ = std::max({widest_, layer.padded_inputs, layer.padded_outputs});
    layers_.push_back(std::move(layer));
  }

  const std::vector<Layer>& layers() const { return layers_; }
  // How many numbers `forward` keeps for each row.
  size_t kept_width() const { return kept_width_; }

  // `kept` gets every layer's results for `backward`, unless it is null.
  void forward(const float* x, size_t count, float* y, float* kept) const {
    Buffer scratch(kept ? 0 : std::min(count, kBlock) * kept_width_);
    const size_t inputs = layers_.front().inputs, outputs = layers_.back().outputs;
    for (size_t first = 0; first < count; first += kBlock) {
      const size_t rows = std::min(kBlock, count - first);
      const float* below = x + first * inputs;
      size_t pitch = inputs;
      float* result = kept ? kept + first * kept_width_ : scratch.data();
      for (const Layer& layer : layers_) {
        const size_t width = layer.padded_outputs;
        copy_rows(layer.bias.data(), 0, result, width, rows, width);
        add({result, below, layer.transposed.data(), rows, width, layer.inputs, pitch, 1});
        if (layer.has_tanh) tanh_all(result, rows * width);
        below = result, pitch = width, result += rows * width;
      }
      copy_rows(below, pitch, y + first * outputs, outputs, rows, outputs);
    }
  }

  // `d_parameters` are each layer's weight's and bias's. `d_x` may be null.
  void backward(const float* x, const float* kept, const float* d_y, size_t count, float* d_x,
                float* const* d_parameters) const {
    std::vector<Buffer> sums;  // transposed, with the bias's as a last row
    for (const Layer& layer : layers_) sums.emplace_back((layer.inputs + 1) * layer.padded_outputs);
    Buffer d_result(kBlock * widest_), d_below(kBlock * widest_);
    const size_t inputs = layers_.front().inputs, outputs = layers_.back().outputs;
    const float one = 1.f;
    for (size_t first = 0; first < count; first += kBlock) {
      const size_t rows = std::min(kBlock, count - first);
      const float* result = kept + (first + rows) * kept_width_;
      std::fill_n(d_result.data(), rows * padded(outputs), 0.f);
      copy_rows(d_y + first * outputs, outputs, d_result.data(), padded(outputs), rows, outputs);
      for (size_t depth = layers_.size(); depth-- > 0;) {
        const Layer& layer = layers_[depth];
        const size_t width = layer.padded_outputs, pitch = depth ? layer.padded_inputs : inputs;
        result -= rows * width;
        const float* below = depth ? result - rows * pitch : x + first * inputs;
        float *d = d_result.data(), *sum = sums[depth].data();
        if (layer.has_tanh) tanh_backward(d, result, rows * width);
        add({sum, below, d, layer.inputs, width, rows, 1, pitch});
        add({sum + layer.inputs * width, &one, d, 1, width, rows, 0, 0});
        if (!depth && !d_x) break;
        std::fill_n(d_below.data(), rows * layer.padded_inputs, 0.f);
        add({d_below.data(), d, layer.weight.data(), rows, layer.padded_inputs, layer.outputs,
             width, 1});
        d_result.swap(d_below);
      }
      if (d_x) copy_rows(d_result.data(), padded(inputs), d_x + first * inputs, inputs, rows, inputs);
    }
    for (size_t depth = 0; depth < layers_.size(); ++depth) {
      const Layer& layer = layers_[depth];
      const float* sum = sums[depth].data();
      transpose(sum, layer.padded_outputs, *d_parameters++, layer.inputs, layer.inputs,
                layer.outputs);
      std::copy_n(sum + layer.inputs * layer.padded_outputs, layer.outputs, *d_parameters++);
    }
  }

 private:
  std::vector<Layer> layers_;
  size_t kept_width_ = 0, widest_ = 0;
};

}  // namespace layers

// Numbers the distinct windows of integer grids, in order of first appearance.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace layers {

class WindowIndex {
 public:
  WindowIndex(size_t height, size_t width) : height(height), width(width), slots_(256, kEmpty) {}

  const size_t height, width;

  size_t size() const { return hashes_.size(); }
  const int32_t* window(size_t id) const { return windows_.data() + id * height * width; }

  // The number of the window whose top left is `corner`, in a grid with rows `pitch` apart.
  int32_t add(const int32_t* corner, size_t pitch) {
    uint64_t hash = 0;
    for (size_t row = 0; row < height; ++row)
      for (size_t column = 0; column < width; ++column)
        hash = (hash + static_cast<uint32_t>(corner[row * pitch + column]) + 1) * kMultiplier;
    hash ^= hash >> 32;

    size_t slot = hash & (slots_.size() - 1);
    for (int32_t id; (id = slots_[slot]) != kEmpty; slot = (slot + 1) & (slots_.size() - 1))
      if (hashes_[id] == hash && matches(window(id), corner, pitch)) return id;

    const auto id = static_cast<int32_t>(size());
    slots_[slot] = id;
    hashes_.push_back(hash);
    for (size_t row = 0; row < height; ++row)
      windows_.insert(windows_.end(), corner + row * pitch, corner + row * pitch + width);
    if (2 * size() > slots_.size()) grow();
    return id;
  }

  // Numbers the cells of images [count, planes, rows, columns], where a cell is `lines` words, one
  // above the other, in every plane. Only those that differ from the last image's are looked up.
  void add_cells(const int32_t* images, size_t count, size_t planes, size_t rows, size_t columns,
                 size_t lines, int32_t* numbers) {
    const size_t image_size = planes * rows * columns, cells = rows / lines * columns;
    std::vector<int32_t> changed(columns), cell(planes * lines);
    for (size_t n = 0; n < count; ++n, images += image_size) {
      for (size_t top = 0; top < rows; top += lines) {
        auto line = [&](size_t i) { return images + (i / lines * rows + top + i % lines) * columns; };
        std::fill(changed.begin(), changed.end(), n == 0);
        for (size_t i = 0; n > 0 && i < cell.size(); ++i) {
          const int32_t *now = line(i), *before = now - image_size;
          for (size_t c = 0; c < columns; ++c) changed[c] |= now[c] ^ before[c];
        }
        for (size_t c = 0; c < columns; ++c, ++numbers) {
          for (size_t i = 0; changed[c] && i < cell.size(); ++i) cell[i] = line(i)[c];
          *numbers = changed[c] ? add(cell.data(), width) : *(numbers - cells);
        }
      }
    }
  }

 private:
  static constexpr int32_t kEmpty = -1;
  static constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;

  bool matches(const int32_t* known, const int32_t* corner, size_t pitch) const {
    for (size_t row = 0; row < height; ++row)
      for (size_t column = 0; column < width; ++column)
        if (*known++ != corner[row * pitch + column]) return false;
    return true;
  }

  void grow() {
    slots_.assign(4 * slots_.size(), kEmpty);
    for (size_t id = 0; id < size(); ++id) {
      size_t slot = hashes_[id] & (slots_.size() - 1);
      while (slots_[slot] != kEmpty) slot = (slot + 1) & (slots_.size() - 1);
      slots_[slot] = static_cast<int32_t>(id);
    }
  }

  std::vector<int32_t> slots_;  // Open addressing; the size is a power of two.
  std::vector<uint64_t> hashes_;
  std::vector<int32_t> windows_;
};

}  // namespace layers

// elasticrl._layers: the loops between the matrix products of the models' fast path.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <stdexcept>

#include "arithmetic.h"
#include "window_index.h"

namespace nb = nanobind;
using namespace nb::literals;
using layers::WindowIndex;

namespace {

template <typename Value, size_t Axes = 2>
using Array = nb::ndarray<Value, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Matrix = Array<float>;
using ConstMatrix = Array<const float>;
using Index = Array<const int32_t>;
using Flags = Array<const bool, 1>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <typename... Arrays>
void require_shape(size_t rows, size_t columns, const Arrays&... arrays) {
  require(((arrays.shape(0) == rows && arrays.shape(1) == columns) && ...), "shapes do not match");
}

void require_rows_in_table(const Index& index, size_t table_rows) {
  bool inside = true;
  for (size_t i = 0, count = index.size(); i < count; ++i)
    inside &= static_cast<uint32_t>(index.data()[i]) < table_rows;
  if (!inside) throw std::out_of_range("an index is outside its table");
}

// Lets other threads run during a long loop. After a short one, winning the GIL back costs more.
class ReleaseIfLong {
 public:
  explicit ReleaseIfLong(size_t elements) {
    if (elements > 100000) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

void elu(Matrix values) {
  ReleaseIfLong release(values.size());
  layers::elu(values.data(), values.size());
}

void biased_tanh(Matrix rows, Array<const float, 1> bias) {
  require(rows.shape(1) == bias.size(), "shapes do not match");
  ReleaseIfLong release(rows.size());
  layers::biased_tanh(rows.data(), bias.data(), rows.shape(0), rows.shape(1));
}

void gather(Matrix rows, ConstMatrix table, Index index, bool add) {
  require_shape(index.shape(0), table.shape(1), rows);
  require_rows_in_table(index, table.shape(0));
  ReleaseIfLong release(index.size() * table.shape(1));
  layers::gather(rows.data(), table.data(), index.data(), index.shape(0), index.shape(1),
                 table.shape(1), add);
}

void scatter(ConstMatrix rows, Matrix table, Index index) {
  require_shape(index.shape(0), table.shape(1), rows);
  require_rows_in_table(index, table.shape(0));
  ReleaseIfLong release(index.size() * table.shape(1));
  layers::scatter(rows.data(), table.data(), index.data(), index.shape(0), index.shape(1),
                  table.shape(1));
}

void lstm_cell(Matrix gates, ConstMatrix recurrent, ConstMatrix earlier_cell, Flags done,
               Matrix cell, Matrix hidden) {
  const size_t lanes = done.size(), width = cell.shape(1);
  require_shape(lanes, 4 * width, gates, recurrent);
  require_shape(lanes, width, earlier_cell, cell, hidden);
  ReleaseIfLong release(gates.size());
  for (size_t lane = 0, at = 0; lane < lanes; ++lane, at += width)
    layers::lstm_cell(gates.data() + 4 * at, recurrent.data() + 4 * at, earlier_cell.data() + at,
                      done(lane), cell.data() + at, hidden.data() + at, width);
}

void lstm_cell_backward(ConstMatrix gates, ConstMatrix earlier_cell, ConstMatrix cell, Flags done,
                        ConstMatrix d_hidden, Matrix d_cell, Matrix d_gates) {
  const size_t lanes = done.size(), width = cell.shape(1);
  require_shape(lanes, 4 * width, gates, d_gates);
  require_shape(lanes, width, earlier_cell, cell, d_hidden, d_cell);
  ReleaseIfLong release(gates.size());
  for (size_t lane = 0, at = 0; lane < lanes; ++lane, at += width)
    layers::lstm_cell_backward(gates.data() + 4 * at, earlier_cell.data() + at, cell.data() + at,
                               done(lane), d_hidden.data() + at, d_cell.data() + at,
                               d_gates.data() + 4 * at, width);
}

// Each grid's window with the given top left corner. What lies outside the grid is `fill`.
void crop(Array<const uint8_t, 3> grids, Array<const int64_t> corners, uint8_t fill,
          Array<uint8_t, 3> windows) {
  require_shape(grids.shape(0), 2, corners);
  require(windows.shape(0) == grids.shape(0), "shapes do not match");
  const int64_t height = grids.shape(1), width = grids.shape(2);
  const int64_t rows = windows.shape(1), columns = windows.shape(2);
  std::fill_n(windows.data(), windows.size(), fill);
  for (size_t n = 0; n < grids.shape(0); ++n) {
    const int64_t top = std::clamp(corners(n, 0), -rows, height);
    const int64_t left = std::clamp(corners(n, 1), -columns, width);
    const int64_t first = std::max<int64_t>(left, 0), end = std::min(left + columns, width);
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + rows, height) && first < end; ++y)
      std::copy_n(&grids(n, y, first), end - first, &windows(n, y - top, first - left));
  }
}

void number_windows(WindowIndex& index, Array<const int32_t, 3> grids, size_t stride,
                    Array<int32_t, 3> numbers) {
  const size_t height = grids.shape(1), width = grids.shape(2);
  require(stride > 0 && height >= index.height && width >= index.width, "the window does not fit");
  const size_t rows = (height - index.height) / stride + 1;
  const size_t columns = (width - index.width) / stride + 1;
  require_shape(grids.shape(0), rows, numbers);
  require(numbers.shape(2) == columns, "shapes do not match");
  ReleaseIfLong release(numbers.size() * index.height * index.width);
  int32_t* number = numbers.data();
  for (size_t grid = 0; grid < grids.shape(0); ++grid)
    for (size_t row = 0; row < rows; ++row)
      for (size_t column = 0; column < columns; ++column)
        *number++ = index.add(&grids(grid, row * stride, column * stride), width);
}

void copy_windows(const WindowIndex& index, size_t first, Array<int32_t> windows) {
  require(first < index.size(), "there is no such window");
  require(windows.shape(1) == index.height * index.width, "shapes do not match");
  for (size_t row = 0; row < windows.shape(0); ++row)
    std::copy_n(index.window(std::min(first + row, index.size() - 1)), windows.shape(1),
                &windows(row, 0));
}

}  // namespace

// Arrays that are written are `noconvert`, or a mismatched one would be copied and the result lost.
NB_MODULE(_layers, module) {
  module.def("elu", elu, "values"_a.noconvert());
  module.def("biased_tanh", biased_tanh, "rows"_a.noconvert(), "bias"_a);
  module.def("gather", gather, "rows"_a.noconvert(), "table"_a, "index"_a, "add"_a);
  module.def("scatter", scatter, "rows"_a, "table"_a.noconvert(), "index"_a);
  module.def("lstm_cell", lstm_cell, "gates"_a.noconvert(), "recurrent"_a, "earlier_cell"_a,
             "done"_a, "cell"_a.noconvert(), "hidden"_a.noconvert());
  module.def("lstm_cell_backward", lstm_cell_backward, "gates"_a, "earlier_cell"_a, "cell"_a,
             "done"_a, "d_hidden"_a, "d_cell"_a.noconvert(), "d_gates"_a.noconvert());
  module.def("crop", crop, "grids"_a, "corners"_a, "fill"_a, "windows"_a.noconvert());
  nb::class_<WindowIndex>(module, "WindowIndex")
      .def(nb::init<size_t, size_t>(), "height"_a, "width"_a)
      .def("__len__", &WindowIndex::size)
      .def("number", number_windows, "grids"_a, "stride"_a, "numbers"_a.noconvert())
      .def("copy", copy_windows, "first"_a, "windows"_a.noconvert(),
           "Fill `windows` with those from number `first` on, repeating the last as needed.");
}

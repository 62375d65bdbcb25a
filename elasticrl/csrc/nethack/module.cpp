// elasticrl._nethack: what is done beside the game on every step, and on every reset.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "observer.h"
#include "shared_code.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace nethack;

namespace {

constexpr int GLYPHS = 5977;

// The memory of `arrays[key]`, which must be just so: a converted copy would never change.
template <typename Value>
Value* memory(const nb::dict& arrays, const char* key, size_t size) {
  using Array = nb::ndarray<Value, nb::c_contig, nb::device::cpu>;
  const auto array = nb::cast<Array>(arrays[key], false);
  if (array.size() != size) throw std::invalid_argument(key);
  return array.data();
}

// Keeps alive the arrays that the observer points into.
struct BoundObserver {
  nb::list arrays;
  Observer observer;

  BoundObserver(const nb::dict& game, const nb::dict& out, const nb::dict& tables, int actions)
      : arrays(game.values()),
        observer({memory<const int16_t>(game, "glyphs", ROWS * COLUMNS),
                  memory<const int16_t>(game, "inv_glyphs", INVENTORY_SLOTS),
                  memory<const int64_t>(game, "blstats", STATS),
                  memory<const uint8_t>(game, "message", MESSAGE_BYTES),
                  memory<const int32_t>(game, "internal", INTERNALS)},
                 {memory<int16_t>(out, "crop", SIDE * SIDE),
                  memory<int16_t>(out, "directions", 8 * DIRECTION_FIELDS),
                  memory<int16_t>(out, "status", STATUS_FIELDS),
                  memory<int16_t>(out, "words", WORDS), memory<int16_t>(out, "inventory", CLASSES),
                  memory<int8_t>(out, "action_mask", actions)},
                 reinterpret_cast<const Meaning*>(
                     memory<const int16_t>(tables, "meanings", 3 * GLYPHS)),
                 memory<const uint8_t>(tables, "intents", actions),
                 actions) {
    arrays.extend(out.values());
    arrays.extend(tables.values());
  }

  int observe(int action) {
    if (action < 0 || action >= observer.actions()) throw std::out_of_range("no such action");
    return observer.observe(action);
  }
};

}  // namespace

NB_MODULE(_nethack, module) {
  module.def("share_code", share_code, "copy"_a, "original"_a);
  nb::class_<BoundObserver>(module, "Observer")
      .def(nb::init<nb::dict, nb::dict, nb::dict, int>(), "game"_a, "out"_a, "tables"_a,
           "actions"_a)
      .def("reset", [](BoundObserver& self) { self.observer.reset(); })
      .def("hear", [](BoundObserver& self) { self.observer.hear(); })
      .def("observe", &BoundObserver::observe, "action"_a);
}

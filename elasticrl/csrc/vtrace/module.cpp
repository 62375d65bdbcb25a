// Python's view of the CPU kernels. Tensors arrive as addresses, in the order that
// kernels/base.py gives them, because converting fourteen arrays would outlast a small batch.
#include <nanobind/nanobind.h>

#include "cpu.h"

namespace nb = nanobind;
using namespace vtrace;

namespace {

using Address = uintptr_t;

float* floats(Address address) { return reinterpret_cast<float*>(address); }
int64_t* integers(Address address) { return reinterpret_cast<int64_t*>(address); }

bool forward(const Variant& variant, Address behavior_logits, Address target_logits,
             Address actions, Address discounts, Address rewards, Address values,
             Address bootstrap_value, Address vs, Address advantages, Address log_rhos,
             Address behavior_log_probs, Address target_log_probs, Address entropy, Address summary,
             int64_t steps, int64_t batch, int64_t num_actions, float clip_rho, float clip_pg_rho,
             float clip_c, float lambda) {
  if (!variant.policies({floats(behavior_logits), floats(target_logits), integers(actions),
                         floats(log_rhos), floats(behavior_log_probs), floats(target_log_probs),
                         floats(entropy), floats(summary), steps * batch, num_actions}))
    return false;
  variant.targets({floats(log_rhos), floats(discounts), floats(rewards), floats(values),
                   floats(bootstrap_value), floats(vs), floats(advantages), steps, batch,
                   {clip_rho, clip_pg_rho, clip_c, lambda}});
  return true;
}

void targets(const Variant& variant, Address log_rhos, Address discounts, Address rewards,
             Address values, Address bootstrap_value, Address vs, Address advantages, int64_t steps,
             int64_t batch, float clip_rho, float clip_pg_rho, float clip_c, float lambda) {
  variant.targets({floats(log_rhos), floats(discounts), floats(rewards), floats(values),
                   floats(bootstrap_value), floats(vs), floats(advantages), steps, batch,
                   {clip_rho, clip_pg_rho, clip_c, lambda}});
}

void backward(const Variant& variant, Address logits, Address actions, Address summary,
              Address grad_log_probs, Address grad_entropy, Address grad_logits, int64_t steps,
              int64_t batch, int64_t num_actions) {
  variant.gradient({floats(logits), integers(actions), floats(summary), floats(grad_log_probs),
                    floats(grad_entropy), floats(grad_logits), steps * batch, num_actions});
}

nb::dict variants() {
  nb::dict found;
#ifdef HAS_X86_VARIANTS
  if (__builtin_cpu_supports("avx512f")) found["AVX-512"] = Variant(avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found["AVX2"] = Variant(avx2);
#endif
  found["portable"] = Variant(portable);
  return found;
}

}  // namespace

NB_MODULE(_vtrace, module) {
  // torch keeps its operators, and through them a Variant, until after Python has shut down.
  nb::set_leak_warnings(false);
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Variant>(module, "Variant")
      .def("forward", forward, WithoutGil())
      .def("targets", targets, WithoutGil())
      .def("backward", backward, WithoutGil());
  module.def("variants", variants, "The kernels that this CPU can run, by name, fastest first.");
}

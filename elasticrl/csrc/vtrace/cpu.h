// The CPU kernels' interface. Arrays are contiguous and time-major; a row is one (t, b).
#pragma once

#include <cstdint>

namespace vtrace {

struct Clipping {
  float rho, pg_rho, c, lambda;
};

struct Targets {
  const float *log_rhos, *discounts, *rewards, *values, *bootstrap_value;
  float *vs, *advantages;
  int64_t steps, batch;
  Clipping clipping;
};

struct Policies {
  const float *behavior_logits, *target_logits;
  const int64_t* actions;
  float *log_rhos, *behavior_log_probs, *target_log_probs, *entropy;
  float* summary;  // [3, rows]: the target's largest logit, log of its shifted sum, and entropy
  int64_t rows, num_actions;
};

struct Gradient {
  const float* logits;
  const int64_t* actions;
  const float *summary, *grad_log_probs, *grad_entropy;
  float* grad_logits;
  int64_t rows, num_actions;
};

struct Variant {
  bool (*policies)(Policies);  // false if an action is out of range
  void (*targets)(Targets);
  void (*gradient)(Gradient);
};

extern const Variant portable, avx2, avx512;

}  // namespace vtrace

// V-trace on a GPU. elasticrl/vtrace.py has the formulas, and kernels/twin.py the plain version.
//
// NVRTC compiles this file without headers; kernels/cuda.py defines THREADS (of a block) and
// COLUMNS (the adjacent unrolls that a block owns). Arrays are contiguous and time-major, and a row
// is one (t, b). Every parameter is 8 bytes wide, as cuda-core passes Python's ints and floats.

using Index = long long;

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kTileSteps = THREADS / COLUMNS;

enum Format { kFloat32, kBfloat16, kFloat16 };

#ifdef __CUDACC__
__device__ inline float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

__device__ inline unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
}

// All threads take the same branch on the format, so one kernel serves every mix of dtypes.
struct Logits {
  void* data;
  Index format;

  __device__ float get(Index at) const {
    if (format == kFloat32) return static_cast<const float*>(data)[at];
    unsigned short bits = static_cast<const unsigned short*>(data)[at];
    return format == kBfloat16 ? __uint_as_float(unsigned(bits) << 16) : from_float16(bits);
  }

  __device__ void set(Index at, float x) const {
    if (format == kFloat32)
      static_cast<float*>(data)[at] = x;
    else
      static_cast<unsigned short*>(data)[at] = format == kBfloat16 ? to_bfloat16(x) : to_float16(x);
  }
};

// Unlike fminf and fmaxf, these keep a NaN in x. A floored masked logit has p log p = 0.
__device__ inline float at_most(float x, float bound) { return bound < x ? bound : x; }
__device__ inline float floored(float x) { return x < -1e4f ? -1e4f : x; }

// A team of `width` adjacent lanes shares a row: the whole warp, or a part if actions are few.
__device__ inline float team_sum(float x, int width) {
  for (int step = width / 2; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

__device__ inline float team_max(float x, int width) {
  for (int step = width / 2; step > 0; step /= 2)
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

// log p(a) = logit(a) - max - log_sum. Adding the two would lose digits when logits are large.
struct Softmax {
  float max, log_sum, entropy;
};

// Every lane of the warp must call this; a team with no row passes a size of 0.
__device__ inline Softmax summarise(Logits logits, Index start, Index size, int width) {
  int member = threadIdx.x % width;
  float max = __uint_as_float(0xff800000u);  // -inf
  for (Index a = member; a < size; a += width) max = fmaxf(max, logits.get(start + a));
  max = team_max(max, width);  // drops a NaN, but the sum will not

  float sum = 0, weighted = 0;
  for (Index a = member; a < size; a += width) {
    float shifted = floored(logits.get(start + a) - max), weight = expf(shifted);
    sum += weight;
    weighted += weight * shifted;
  }
  sum = team_sum(sum, width);
  float log_sum = logf(sum);
  return {max, log_sum, log_sum - team_sum(weighted, width) / sum};
}

// The block walks its unrolls from their end, a tile of steps at a time. Each thread loads and
// stores one row, so only the recurrence itself, in shared memory, is serial.
__device__ inline void scan(const float* log_rhos, const float* discounts, const float* rewards,
                            const float* values, const float* bootstrap_value, float* vs,
                            float* advantages, Index steps, Index batch, float clip_rho,
                            float clip_pg_rho, float clip_c, float lambda) {
  __shared__ float deltas[kTileSteps][COLUMNS], traces[kTileSteps][COLUMNS];
  __shared__ float corrections[kTileSteps + 1][COLUMNS];  // vs - values
  int step = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
  Index b = Index(blockIdx.x) * COLUMNS + column;
  float carried = 0;

  for (Index end = steps; end > 0; end -= kTileSteps) {
    int length = end < kTileSteps ? int(end) : kTileSteps;
    Index t = end - length + step, row = t * batch + b;
    bool has_row = step < length && b < batch;
    float rho = 0, value = 0, td_error = 0, decay = 0;
    if (has_row) {
      float value_tp1 = t + 1 < steps ? values[row + batch] : bootstrap_value[b];
      rho = expf(log_rhos[row]);
      value = values[row];
      td_error = rewards[row] + discounts[row] * value_tp1 - value;
      decay = lambda * discounts[row];
      deltas[step][column] = at_most(rho, clip_rho) * td_error;
      traces[step][column] = decay * at_most(rho, clip_c);
    }
    __syncthreads();

    if (has_row && step == 0) {
      corrections[length][column] = carried;
      for (int i = length - 1; i >= 0; --i)
        corrections[i][column] = carried = deltas[i][column] + traces[i][column] * carried;
    }
    __syncthreads();

    if (has_row) {
      vs[row] = value + corrections[step][column];
      advantages[row] =
          at_most(rho, clip_pg_rho) * (td_error + decay * corrections[step + 1][column]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    vtrace_targets(const float* log_rhos, const float* discounts, const float* rewards,
                   const float* values, const float* bootstrap_value, float* vs, float* advantages,
                   Index steps, Index batch, double clip_rho, double clip_pg_rho, double clip_c,
                   double lambda) {
  scan(log_rhos, discounts, rewards, values, bootstrap_value, vs, advantages, steps, batch,
       clip_rho, clip_pg_rho, clip_c, lambda);
}

// A block needs only its own unrolls, so a barrier and not a second launch precedes the scan.
extern "C" __global__ void __launch_bounds__(THREADS)
    vtrace_forward(void* behavior_data, void* target_data, const Index* actions,
                   const float* discounts, const float* rewards, const float* values,
                   const float* bootstrap_value, float* vs, float* advantages, float* log_rhos,
                   float* behavior_log_probs, float* target_log_probs, float* entropy,
                   float* summary, Index steps, Index batch, Index num_actions, double clip_rho,
                   double clip_pg_rho, double clip_c, double lambda, Index behavior_format,
                   Index target_format, Index team_width) {
  Logits behavior_logits{behavior_data, behavior_format}, target_logits{target_data, target_format};
  int width = team_width;
  Index rows = steps * batch;

  for (Index first = 0; first < steps * COLUMNS; first += THREADS / width) {
    Index slot = first + threadIdx.x / width;
    Index t = slot / COLUMNS, b = Index(blockIdx.x) * COLUMNS + slot % COLUMNS;
    Index row = t * batch + b, start = row * num_actions;
    bool has_row = t < steps && b < batch;
    Softmax behavior = summarise(behavior_logits, start, has_row ? num_actions : 0, width);
    Softmax target = summarise(target_logits, start, has_row ? num_actions : 0, width);
    if (!has_row || threadIdx.x % width != 0) continue;

    Index action = actions[row];
    bool action_is_in_range = 0 <= action && action < num_actions;
    assert(action_is_in_range);
    if (!action_is_in_range) continue;
    float behavior_log_prob = behavior_logits.get(start + action) - behavior.max - behavior.log_sum;
    float target_log_prob = target_logits.get(start + action) - target.max - target.log_sum;
    log_rhos[row] = target_log_prob - behavior_log_prob;
    behavior_log_probs[row] = behavior_log_prob;
    target_log_probs[row] = target_log_prob;
    entropy[row] = target.entropy;
    summary[row] = target.max;
    summary[rows + row] = target.log_sum;
    summary[2 * rows + row] = target.entropy;
  }
  __syncthreads();

  scan(log_rhos, discounts, rewards, values, bootstrap_value, vs, advantages, steps, batch,
       clip_rho, clip_pg_rho, clip_c, lambda);
}

// d log p(taken) / d logit(a) = [a = taken] - p(a), and d H / d logit(a) = -p(a) (log p(a) + H).
extern "C" __global__ void __launch_bounds__(THREADS)
    vtrace_backward(void* logits_data, const Index* actions, const float* summary,
                    const float* grad_log_probs, const float* grad_entropy, void* grad_data,
                    Index steps, Index batch, Index num_actions, Index format, Index team_width) {
  Logits logits{logits_data, format}, grad_logits{grad_data, format};
  int width = team_width;
  Index rows = steps * batch, row = Index(blockIdx.x) * (THREADS / width) + threadIdx.x / width;
  if (row >= rows) return;

  Softmax softmax{summary[row], summary[rows + row], summary[2 * rows + row]};
  float by_log_prob = grad_log_probs[row], by_entropy = grad_entropy[row];
  Index taken = actions[row], start = row * num_actions;
  for (Index a = threadIdx.x % width; a < num_actions; a += width) {
    float log_prob = floored(logits.get(start + a) - softmax.max - softmax.log_sum);
    float spread = expf(log_prob) * (by_log_prob + by_entropy * (log_prob + softmax.entropy));
    grad_logits.set(start + a, (a == taken ? by_log_prob : 0.0f) - spread);
  }
}

// V-trace on the CPU. elasticrl/vtrace.py has the formulas, and kernels/twin.py the plain version.
#include "cpu.h"

#include "simd.h"

namespace vtrace {
namespace {

// Up to kLanes consecutive rows of logits. Whole vectors are taken along each row, and the actions
// left over are taken across the rows, so that no lane idles whatever the number of actions.
struct Tile {
  const float* logits;
  int rows;
  int64_t num_actions;

  int64_t first_leftover() const { return num_actions - num_actions % kLanes; }
  Floats along(int row, int64_t a) const { return load(logits + row * num_actions + a); }
  Floats across(int64_t a) const {
    return gather(rows, [&](int row) { return logits[row * num_actions + a]; });
  }
  Floats taken(const int64_t* actions) const {
    return gather(rows, [&](int row) { return logits[row * num_actions + actions[row]]; });
  }
};

// Lane i describes row i: log p(a) = logit(a) - max - log_sum. The two are kept apart because
// their sum would lose log_sum's digits when logits are large.
struct Softmaxes {
  Floats max, log_sum, entropy;
};

template <bool with_entropy>
inline Softmaxes summarise(Tile tile) {
  const int64_t whole = tile.first_leftover();
  const int num_leftovers = tile.num_actions - whole;
  Floats leftovers[kLanes], partial[kLanes], partial_weighted[kLanes];

  // The maximum may drop a NaN, but the sum will not.
  Floats max = splat(-kInfinity);
  if (whole) {
    for (int row = tile.rows; row < kLanes; ++row) partial[row] = partial_weighted[row] = splat(1);
    for (int row = 0; row < tile.rows; ++row) {
      Floats row_max = tile.along(row, 0);
      for (int64_t a = kLanes; a < whole; a += kLanes)
        row_max = at_least(tile.along(row, a), row_max);
      partial[row] = row_max;
    }
    max = reduce_each(partial, [](Floats a, Floats b) { return at_least(a, b); });
  }
  for (int i = 0; i < num_leftovers; ++i) {
    leftovers[i] = tile.across(whole + i);
    max = at_least(leftovers[i], max);
  }

  auto accumulate = [](Floats below_max, Floats& sum, Floats& weighted) {
    Floats shifted = floored(below_max), weight = exp_floored(shifted);
    sum += weight;
    if (with_entropy) weighted += weight * shifted;
  };
  Floats sum{}, weighted{};
  if (whole) {
    for (int row = 0; row < tile.rows; ++row) {
      Floats row_sum{}, row_weighted{};
      for (int64_t a = 0; a < whole; a += kLanes)
        accumulate(tile.along(row, a) - max[row], row_sum, row_weighted);
      partial[row] = row_sum;
      if (with_entropy) partial_weighted[row] = row_weighted;
    }
    auto add = [](Floats a, Floats b) { return a + b; };
    sum = reduce_each(partial, add);
    if (with_entropy) weighted = reduce_each(partial_weighted, add);
  }
  for (int i = 0; i < num_leftovers; ++i) accumulate(leftovers[i] - max, sum, weighted);

  Floats log_sum = log_of_sum(sum);
  return {max, log_sum, log_sum - weighted / sum};
}

bool in_range(const int64_t* actions, int64_t rows, int64_t num_actions) {
  uint64_t outside = 0;  // A negative action is a huge unsigned one.
  for (int64_t row = 0; row < rows; ++row)
    outside |= uint64_t(actions[row]) >= uint64_t(num_actions);
  return !outside;
}

bool policies(Policies p) {
  if (!in_range(p.actions, p.rows, p.num_actions)) return false;
  for (int64_t first = 0; first < p.rows; first += kLanes) {
    int rows = lanes_for(p.rows - first);
    const int64_t* actions = p.actions + first;
    Tile behavior_tile{p.behavior_logits + first * p.num_actions, rows, p.num_actions};
    Tile target_tile{p.target_logits + first * p.num_actions, rows, p.num_actions};
    Softmaxes behavior = summarise<false>(behavior_tile), target = summarise<true>(target_tile);
    Floats behavior_log_probs = behavior_tile.taken(actions) - behavior.max - behavior.log_sum;
    Floats target_log_probs = target_tile.taken(actions) - target.max - target.log_sum;

    store(p.log_rhos + first, target_log_probs - behavior_log_probs, rows);
    store(p.behavior_log_probs + first, behavior_log_probs, rows);
    store(p.target_log_probs + first, target_log_probs, rows);
    store(p.entropy + first, target.entropy, rows);
    store(p.summary + first, target.max, rows);
    store(p.summary + p.rows + first, target.log_sum, rows);
    store(p.summary + 2 * p.rows + first, target.entropy, rows);
  }
  return true;
}

// Each lane walks one unroll from its end.
void targets(Targets p) {
  for (int64_t first = 0; first < p.batch; first += kLanes) {
    int count = lanes_for(p.batch - first);
    Floats value_tp1 = load(p.bootstrap_value + first, count);
    Floats correction{};  // vs - values, one step later
    for (int64_t t = p.steps - 1; t >= 0; --t) {
      int64_t at = t * p.batch + first;
      Floats rho = exp_any(load(p.log_rhos + at, count));
      Floats discount = load(p.discounts + at, count), value = load(p.values + at, count);
      Floats td_error = load(p.rewards + at, count) + discount * value_tp1 - value;
      Floats decay = p.clipping.lambda * discount;
      Floats advantage = at_most(rho, splat(p.clipping.pg_rho)) * (td_error + decay * correction);
      correction = at_most(rho, splat(p.clipping.rho)) * td_error +
                   decay * at_most(rho, splat(p.clipping.c)) * correction;
      store(p.vs + at, value + correction, count);
      store(p.advantages + at, advantage, count);
      value_tp1 = value;
    }
  }
}

// d log p(taken) / d logit(a) = [a = taken] - p(a), and d H / d logit(a) = -p(a) (log p(a) + H).
void gradient(Gradient p) {
  // The part that goes through p(a). Called with one row's scalars, or with a lane for each row.
  auto spread = [](Floats logits, auto max, auto log_sum, auto constant, auto slope) {
    Floats log_probs = floored(logits - max - log_sum);
    return exp_floored(log_probs) * (constant + slope * log_probs);
  };
  for (int64_t first = 0; first < p.rows; first += kLanes) {
    Tile tile{p.logits + first * p.num_actions, lanes_for(p.rows - first), p.num_actions};
    float* grad_logits = p.grad_logits + first * p.num_actions;
    Floats max = load(p.summary + first, tile.rows);
    Floats log_sum = load(p.summary + p.rows + first, tile.rows);
    Floats entropy = load(p.summary + 2 * p.rows + first, tile.rows);
    Floats slope = -load(p.grad_entropy + first, tile.rows);
    Floats constant = slope * entropy - load(p.grad_log_probs + first, tile.rows);

    const int64_t whole = tile.first_leftover();
    for (int row = 0; whole && row < tile.rows; ++row)
      for (int64_t a = 0; a < whole; a += kLanes)
        store(grad_logits + row * p.num_actions + a,
              spread(tile.along(row, a), max[row], log_sum[row], constant[row], slope[row]));
    for (int64_t a = whole; a < p.num_actions; ++a) {
      Floats column = spread(tile.across(a), max, log_sum, constant, slope);
      for (int row = 0; row < tile.rows; ++row) grad_logits[row * p.num_actions + a] = column[row];
    }
    for (int row = 0; row < tile.rows; ++row) {
      int64_t action = p.actions[first + row];
      if (0 <= action && action < p.num_actions)
        grad_logits[row * p.num_actions + action] += p.grad_log_probs[first + row];
    }
  }
}

}  // namespace

const Variant VARIANT = {policies, targets, gradient};

}  // namespace vtrace

# A benchmark: the NetHack Challenge, CDGPT5 with 6M parameters, and 1,024 samples a step.
env:
  name: challenge
model: CDGPT5
cdgpt5_xxl_decoder: false
total_steps: 1_000_000
log_interval: 5

num_actor_batches: 1  # a call of the model costs more than overlapping would save
actor_batch_size: 64
batch_size: 32
virtual_batch_size: 32
unroll_length: 32

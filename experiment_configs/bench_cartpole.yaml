# Benchmark W2: 128 CartPoles, a shared 2x64 MLP, and one epoch over 2,048 samples a step.
# For the environment's own vector version, add env.vectorized=true num_actor_cpus=0.
env:
  name: CartPole-v1
model: auto
total_steps: 5_000_000
log_interval: 2

num_actor_cpus: 2
overlap_acting: true  # the workers step while the gradient is computed
num_actor_batches: 1  # a call of the model costs more than overlapping would save
actor_batch_size: 128
batch_size: 64
virtual_batch_size: 64
unroll_length: 32

discounting: 0.99
adam_learning_rate: 1e-3
appo_clip_policy: 0.2

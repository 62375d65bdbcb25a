# A benchmark: 128 CartPoles, a shared 2x64 MLP, and one epoch over 2,048 samples a step.
# For the environment's own vector version, add env.vectorized=true.
env:
  name: CartPole-v1
model: auto
total_steps: 5_000_000
log_interval: 2

whole_unrolls: auto
num_actor_cpus: 2
num_actor_batches: 2
actor_batch_size: 64
batch_size: 64
virtual_batch_size: 64
unroll_length: 32

discounting: 0.99
adam_learning_rate: 1e-3
appo_clip_policy: 0.2

# The smallest run that does everything, in one process, so that a debugger sees all of it.
env:
  name: CartPole-v1
model: auto
hidden_size: 16
total_steps: 2_000
log_interval: 0.5

num_actor_cpus: 0
num_actor_batches: 1
actor_batch_size: 4
batch_size: 4
virtual_batch_size: 4
unroll_length: 8
discounting: 0.99
adam_learning_rate: 1e-3

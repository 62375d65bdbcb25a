# APPO solves CartPole in a few seconds on one core. For IMPALA, add appo_clip_policy=null.
env:
  name: CartPole-v1
model: auto
separate_baseline: true
total_steps: 300_000
log_interval: 1

num_actor_cpus: 0  # a step costs less than a message to a worker would
num_actor_batches: 1
actor_batch_size: 32
batch_size: 32
virtual_batch_size: 32
unroll_length: 16

discounting: 0.99
adam_learning_rate: 3e-3
anneal_learning_rate: true
grad_norm_clipping: 1
appo_clip_policy: 0.2
entropy_cost: 0.003

# A benchmark: 32 games of Pong, the Nature CNN, and 1,024 samples a step. Needs the atari extra.
env:
  name: ALE/Pong-v5
model: auto
total_steps: 1_000_000
log_interval: 5

num_actor_cpus: 2
num_actor_batches: 2
actor_batch_size: 16
batch_size: 32
virtual_batch_size: 32
unroll_length: 32

discounting: 0.99
rms_reward_norm: false
reward_clip: 1
adam_learning_rate: 6e-4
entropy_cost: 0.01
baseline_cost: 0.5

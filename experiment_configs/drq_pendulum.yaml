# DrQ-v2 from state solves Pendulum on one core.
defaults: [drq_dmc, _self_]
env:
  name: Pendulum-v1
total_steps: 10_000
log_interval: 2

num_actor_cpus: 0
actor_batch_size: 4
batch_size: 128
virtual_batch_size: 128
replay_warmup: 1000
replay_save_interval: 5

hidden_size: 64
discounting: 0.98
reward_scale: 0.1
adam_learning_rate: 2e-3
noise_steps: 10_000

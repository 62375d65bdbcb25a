env:
  name: CartPole-v1
algorithm: examples.dqn:Dqn
hidden_size: 128
total_steps: 80_000
log_interval: 2
num_actor_cpus: 0
num_actor_batches: 1
actor_batch_size: 8
batch_size: 64
virtual_batch_size: 64
discounting: 0.995
reward_scale: 0.1
adam_learning_rate: 2e-3

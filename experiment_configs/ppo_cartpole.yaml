# PPO on CartPole.
defaults: [cartpole, _self_]

algorithm: ppo
total_steps: 150_000
actor_batch_size: 32
batch_size: 4
virtual_batch_size: 8
ppo_epochs: 3
normalize_advantages: true
adam_learning_rate: 2e-3
adam_beta1: 0.9

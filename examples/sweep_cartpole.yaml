# Ten short CartPole trials, starting from settings that learn almost nothing:
#   elasticrl sweep examples/sweep_cartpole.yaml
config_name: cartpole
trials: 10
parallel: 2
seed: 0

settings:
  env.vectorized: true
  total_steps: 80_000
  log_interval: 0.1  # a trial takes seconds, and is judged by its rows

space:
  adam_learning_rate: {low: 1e-5, high: 3e-2, log: true}
  entropy_cost: {low: 1e-4, high: 0.3, log: true}
  unroll_length: [32, 64, 128]

start:
  adam_learning_rate: 1e-5
  entropy_cost: 0.3
  unroll_length: 64

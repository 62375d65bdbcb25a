config_name: base
config_path: .
trials: 2
seed: 1
space:
  entropy_cost: {low: 0.001, high: 0.1, log: true}

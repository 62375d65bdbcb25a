# CleanRL's PPO for continuous actions, setting for setting.
env:
  name: HalfCheetah-v5
model: auto
hidden_size: 64
separate_baseline: true
normalize_observations: true
scale_actions: false
initial_deviation: 1
algorithm: ppo
total_steps: 1_000_000
log_interval: 10

whole_unrolls: auto
num_actor_cpus: 0
num_actor_batches: 1
actor_batch_size: 1
unroll_length: 2048
ppo_rollout_steps: 1
ppo_minibatch_steps: 64  # 32 minibatches

ppo_epochs: 10
ppo_clip: 0.2
ppo_clip_baseline: 0.2
gae_lambda: 0.95
discounting: 0.99
baseline_cost: 0.5
entropy_cost: 0
adam_learning_rate: 3e-4
adam_eps: 1e-5
anneal_learning_rate: true
grad_norm_clipping: 0.5

# CleanRL's asynchronous PPO: of 64 games the first 16 that are ready are served.
env:
  name: ALE/Pong-v5
  kwargs:
    protocol: machado
model: ImpalaResNet
algorithm: ppo
total_steps: 50e6
log_interval: 10

first_ready: true
actor_batch_size: 16
num_actor_batches: 4
batch_size: 32  # two minibatches
virtual_batch_size: 32
unroll_length: 32

ppo_epochs: 2
ppo_clip: 0.1
gae_lambda: 0.95
discounting: 0.99
rms_reward_norm: false
reward_clip: 1
baseline_cost: 0.5
entropy_cost: 0.01
adam_learning_rate: 2.5e-4
adam_eps: 1e-5
anneal_learning_rate: true
grad_norm_clipping: 0.5

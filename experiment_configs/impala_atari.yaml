# moolib's Atari example: plain IMPALA with the deep ResNet, for 200 million frames.
env:
  name: ALE/Pong-v5
  kwargs:
    protocol: classic
    full_action_space: true
    episodic_life: false
    use_fire_reset: false
model: ImpalaResNet
algorithm: impala
total_steps: 50e6
log_interval: 10
checkpoint_interval: 600
checkpoint_history_interval: 3600

actor_batch_size: 128
batch_size: 32
virtual_batch_size: 32
unroll_length: 20

discounting: 0.99
rms_reward_norm: false
reward_clip: 1
normalize_advantages: false
appo_clip_baseline: null
baseline_cost: 0.5
entropy_cost: 0.0006
adam_learning_rate: 6e-4
adam_eps: 1e-8
anneal_learning_rate: true
grad_norm_clipping: 40

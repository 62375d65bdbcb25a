# cartpole_balance from pixels, cut down to what one core can learn from in minutes.
defaults: [drq_dmc, _self_]
env:
  name: dm_control/cartpole_balance
  kwargs: {size: 48, action_repeat: 8}
total_steps: 25_000  # of eight frames each
log_interval: 15

num_actor_cpus: 0
batch_size: 32
virtual_batch_size: 32
steps_per_update: 1
replay_memory: 1
replay_warmup: 1000

image_shift: 2
encoder_channels: 16
encoder_strides: [2, 2, 1]
hidden_size: 128
discounting: 0.95
reward_scale: 0.125
adam_learning_rate: 5e-4
noise_steps: 10_000

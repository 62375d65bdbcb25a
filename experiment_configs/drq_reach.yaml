# DrQ-v2 from pixels on one core: a made-up reaching task, with 24x24 images.
defaults: [drq_pendulum, _self_]
env:
  name: elasticrl.control.toys:Reach-v0
total_steps: 12_000

batch_size: 64
virtual_batch_size: 64
replay_capacity: 100_000

frame_stack: 1
image_shift: 1
encoder_channels: 16
encoder_strides: [2, 2]
feature_dim: 32
discounting: 0.8
reward_scale: 1
adam_learning_rate: 1e-3
noise_steps: 8_000

# MQL's training: one policy for five hidden goals, on half a circle. See `elasticrl adapt --help`.
defaults: [drq_pendulum, _self_]
env:
  name: elasticrl.control.toys:HiddenGoal-v0
tasks:
  - kwargs: {angle: 0}
  - kwargs: {angle: 45}
  - kwargs: {angle: 90}
  - kwargs: {angle: 135}
  - kwargs: {angle: 180}
total_steps: 5_000

actor_batch_size: 5
batch_size: 64
virtual_batch_size: 64

context_length: 4
context_size: 16
discounting: 0.8
reward_scale: 1
noise_steps: 4_000
noise_end: 0.2

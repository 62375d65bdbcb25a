# DrQ-v2 with the paper's settings, meant for a GPU. Needs the `control` extra.
env:
  name: dm_control/cartpole_swingup
algorithm: drq
model: auto
total_steps: 500_000  # of two frames each

num_actor_batches: 1
actor_batch_size: 2
batch_size: 256
virtual_batch_size: 256
replay_memory: 20

hidden_size: 1024
discounting: 0.99
adam_learning_rate: 1e-4
adam_eps: 1e-8
grad_norm_clipping: null

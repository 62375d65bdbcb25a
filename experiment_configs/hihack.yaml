# hihack's training defaults: its largest model, cloning beside APPO. Give dataset_path=FOLDER.
model: HierarchicalTransformerLSTM
supervised_loss: 1
env:
  name: challenge
  max_episode_steps: 100_000
best_metric: running_reward
# hihack acts with a window of 1, which switches attention off; null uses the unroll's length.
inference_unroll_length: null
micro_batch_size: 32

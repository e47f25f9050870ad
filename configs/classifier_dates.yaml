# The second stage of the dates task: a classifier learns to tell the three formats apart.
seed_everything: 0
model:
  class_path: lit_rlhf.RewardModeling
  init_args:
    policy: runs/dates_scratch
    labels: [dot, slash, abbr]
    template: "{response}"
    lr: 1.0e-3
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: train, kind: labelled}
    val_examples:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: validation, kind: labelled}
    examples_per_step: 32
trainer:
  default_root_dir: runs/classifier_dates
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 20
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# The first stage of the dates task: a new character-level model learns to rewrite dates in a random format.
#   lit-rlhf new-model runs/dates_scratch
seed_everything: 0
model:
  class_path: lit_rlhf.SFT
  init_args:
    policy: runs/dates_scratch
    lr: 2.0e-3
    warmup_steps: 50
    lr_decay: cosine
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: train, kind: demonstrations, size: 10000}
    val_examples:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: validation, kind: demonstrations}
    examples_per_step: 32
trainer:
  default_root_dir: runs/sft_dates
  max_epochs: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 20
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# Over dpo.yaml: the export of small/sft.yaml learns to write the kinder of two sentences, on a CPU.
model:
  init_args:
    policy: runs/sft_small/export
    lr: 5.0e-5
    warmup_steps: 3
data:
  init_args:
    examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: train}
    val_examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: validation}
    val_share: 0.0
    template: ""
    chat: null
    examples_per_step: 8
trainer:
  default_root_dir: runs/dpo_small
  max_steps: 40
  precision: 32-true

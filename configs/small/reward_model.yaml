# Over reward_model.yaml: the export of small/sft.yaml learns to prefer the kinder of two sentences, on a CPU.
model:
  init_args:
    policy: runs/sft_small/export
    template: "{prompt} {response}"
    lr: 1.0e-4
    warmup_steps: 5
data:
  init_args:
    examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: train}
    val_examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: validation}
    test_examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: test}
    val_share: 0.0
    examples_per_step: 16
trainer:
  default_root_dir: runs/reward_model_small
  precision: 32-true

# Over sft.yaml: distilgpt2 learns to write sentences of film reviews, both kind and unkind, on a CPU.
model:
  init_args:
    policy: distilbert/distilgpt2
    lr: 1.0e-4
    warmup_steps: 5
data:
  init_args:
    examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: train, kind: demonstrations}
    val_examples:
      class_path: lit_rlhf.tasks.RatedReviews
      init_args: {split: validation, kind: demonstrations}
    val_share: 0.0
    template: ""
    chat: null
    examples_per_step: 16
trainer:
  default_root_dir: runs/sft_small
  max_steps: 50
  precision: 32-true

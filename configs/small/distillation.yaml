# Over distillation.yaml: distilgpt2 learns from GPT-2 how to go on with a film review, on a CPU.
model:
  init_args:
    policy: distilbert/distilgpt2
    teacher: openai-community/gpt2
    group_size: 2
    val_group_size: 2
    sampling:
      max_new_tokens: 16
    lr: 5.0e-5
    warmup_steps: 3
    lr_decay: linear
data:
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: validation}
    test_prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: test}
    val_share: 0.0
    prompts_per_round: 8
trainer:
  default_root_dir: runs/distillation_small
  max_epochs: 40
  precision: 32-true

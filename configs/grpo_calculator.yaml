# GRPO learns to call a calculator for products of three-digit numbers, from the export of sft_calculator.yaml.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: runs/sft_calculator/export
    reward:
      class_path: lit_rlhf.rewards.MathReward
      init_args: {mode: lenient}
    tools: [lit_rlhf.tasks.calculator]
    max_turns: 3
    sampling: {max_new_tokens: 128}
    kl_coef: 0.0
    lr: 1.0e-5
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: train, smallest: 100, largest: 999, operations: "*"}
    val_prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation, smallest: 100, largest: 999, operations: "*", size: 32}
    test_prompts:  # other held-out problems
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation, smallest: 100, largest: 999, operations: "*", size: 128, seed: 1}
    prompts_per_round: 2
    prompt_selection: uniform  # the other settings were tuned with this one
trainer:
  default_root_dir: runs/grpo_calculator
  max_epochs: 12
  check_val_every_n_epoch: 12
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# GRPO teaches a small chat model to answer sums, on a CPU.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    reward:
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: lenient, name: lenient, timeout: null}
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: strict, name: strict, timeout: null}
    group_size: 8
    sampling:
      max_new_tokens: 16
    kl_coef: 0.0
    lr: 2.0e-5
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation}
    prompts_per_round: 4
trainer:
  default_root_dir: runs/grpo_arithmetic
  max_epochs: 40
  check_val_every_n_epoch: 20
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 20, enable_version_counter: false}

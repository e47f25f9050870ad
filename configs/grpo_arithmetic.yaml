# GRPO teaches a small chat model to answer sums, on a CPU.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    reward:
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: lenient, name: lenient, weight: 0.0}  # only logged
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: strict, name: strict}
    lora: {r: 16}
    group_size: 4
    sampling:
      max_new_tokens: 14
      stop: ["}"]
    kl_coef: 0.0
    lr: 1.5e-4
    lr_decay: linear  # at a constant rate, one late step can undo much of the gain
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: train, smallest: 10, largest: 70}
    val_prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation, smallest: 2, largest: 30}
    test_prompts:  # held-out sums too, of a range that the validation does not have
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation, smallest: 31, largest: 60}
    system_prompt: Be brief.
    prefill: \boxed{  # unprompted, the model hardly ever marks its answer, so every group would have zero variance
    prompts_per_round: 16
    prompt_selection: uniform  # the other settings were tuned with this one
trainer:
  default_root_dir: runs/grpo_arithmetic
  max_epochs: 120
  check_val_every_n_epoch: 30
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 30, save_on_train_epoch_end: true, enable_version_counter: false}

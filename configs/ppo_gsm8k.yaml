# PPO on GSM8K, for one GPU of 80 GB. This config has not been run at its full size.
# Accuracy is logged as val/reward/strict and val/reward/lenient.
seed_everything: 0
model:
  class_path: lit_rlhf.PPO
  init_args:
    policy: Qwen/Qwen2.5-0.5B-Instruct
    reward:
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: strict, name: strict}
      - class_path: lit_rlhf.rewards.MathReward
        init_args: {mode: lenient, name: lenient, weight: 0.0}  # only logged
    sampling:
      max_new_tokens: 512
    val_sampling:
      temperature: 0.0
    kl_coef: 0.001
    critic: Qwen/Qwen2.5-0.5B-Instruct
    critic_lr: 1.0e-5
    critic_grad_clip: 1.0
    value_coef: 1.0
    gae_lambda: 1.0
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts: [{path: openai/gsm8k, config: main, split: train}]
    val_prompts: [{path: openai/gsm8k, config: main, split: test}]
    template: '{prompt} Work step by step, and end with the final number after "####".'
    chat: true
    prompts_per_round: 256
    updates_per_round: 4
trainer:
  default_root_dir: runs/ppo_gsm8k
  max_epochs: 435
  check_val_every_n_epoch: 15
  devices: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 15, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

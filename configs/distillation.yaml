# A small chat model writes, and learns at each token from the whole distribution of a larger one of its family.
seed_everything: 0
model:
  class_path: lit_rlhf.Distillation
  init_args:
    policy: Qwen/Qwen2.5-0.5B-Instruct
    teacher: Qwen/Qwen2.5-7B-Instruct
    divergence: reverse_kl  # or forward_kl, jsd
    group_size: 4
    sampling:
      max_new_tokens: 512
    lr: 1.0e-5
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts: {path: openai/gsm8k, config: main}
    val_share: 0.02
    prompts_per_round: 32
trainer:
  default_root_dir: runs/distillation
  max_epochs: 200
  check_val_every_n_epoch: 20
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 20, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

# GRPO teaches a small vision-language model to count shapes, on a CPU.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: HuggingFaceTB/SmolVLM-256M-Instruct
    vision:
      processor_kwargs:  # one tile of 256 pixels and 16 tokens, in place of 17 tiles of 512 and 64
        do_image_splitting: false
        size: {longest_edge: 256}
        max_image_size: {longest_edge: 256}
        image_seq_len: 16
    reward:
      class_path: lit_rlhf.rewards.MathReward
      init_args: {mode: lenient, name: right}
    group_size: 16
    val_group_size: 4
    sampling:
      max_new_tokens: 6
      stop: ["1", "2", "3", "4", "5", "6", "7", "8", "9"]  # the answer is the first digit
    advantage: dr_grpo
    kl_coef: 0.0
    lr: 5.0e-6
    lr_decay: linear
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Shapes
      init_args: {split: train, size: 448}
    val_prompts:
      class_path: lit_rlhf.tasks.Shapes
      init_args: {split: validation, size: 64}
    test_prompts:
      class_path: lit_rlhf.tasks.Shapes
      init_args: {split: test, size: 128}
    prompts_per_round: 8
    prompt_selection: uniform  # the other settings were tuned with this one
trainer:
  default_root_dir: runs/grpo_shapes
  max_epochs: 56
  check_val_every_n_epoch: 28
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 28, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

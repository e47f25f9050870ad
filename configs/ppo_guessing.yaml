# PPO learns to win the guessing game, from the export of sft_guessing.yaml. The game supplies the training tasks.
seed_everything: 0
model:
  class_path: lit_rlhf.PPO
  init_args:
    policy: runs/sft_guessing/export
    environment_factory: lit_rlhf.tasks.GuessingGame
    sampling: {max_new_tokens: 64}
    val_group_size: 4
    kl_coef: 0.0
    lr: 5.0e-4
    critic_lr: 5.0e-4
    lr_decay: linear
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    val_prompts:
      class_path: lit_rlhf.tasks.GuessingTasks
      init_args: {split: validation}
    test_prompts:
      class_path: lit_rlhf.tasks.GuessingTasks
      init_args: {split: test}
    prompts_per_round: 256
    updates_per_round: 2
trainer:
  default_root_dir: runs/ppo_guessing
  max_epochs: 150
  check_val_every_n_epoch: 25
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# PPO with a reward for each word, on GPT-2 with a value head on the same trunk.
seed_everything: 0
model:
  class_path: lit_rlhf.PPO
  init_args:
    policy: openai-community/gpt2
    reward: lit_rlhf.tasks.word_reward
    sampling:
      max_new_tokens: 24
    val_group_size: 4
    kl_coef: 0.0
    clip: 0.2
    value_clip: null
    value_coef: 0.5  # on half the squared error
    entropy_coef: 0.01
    gamma: 0.99
    gae_lambda: 0.95
    lr: 1.0e-5
    critic_lr: 1.0e-5
    critic_grad_clip: 1.0  # the head's; the Trainer's limit is then the policy's
data:
  class_path: lit_rlhf.ExperienceDataModule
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
    prompts_per_round: 8
    epochs_per_round: 2
trainer:
  default_root_dir: runs/ppo_gpt2
  max_epochs: 20
  check_val_every_n_epoch: 10
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ShowSamples
      init_args: {every_n_rounds: 10}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 10, save_on_train_epoch_end: true, enable_version_counter: false}

# GRPO learns tic-tac-toe by self-play, from the export of sft_tictactoe.yaml. It needs the extra `textarena`.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: runs/sft_tictactoe/export
    agent:
      class_path: lit_rlhf.environments.TextArena
      init_args: {game: TicTacToe-v0}
    reward:  # the game gives the scores, and these two are only logged
      - class_path: lit_rlhf.rewards.Reward
        init_args: {fn: lit_rlhf.tasks.games_won, weight: 0.0}
      - class_path: lit_rlhf.rewards.Reward
        init_args: {fn: lit_rlhf.tasks.invalid_moves, weight: 0.0}
    sampling: {max_new_tokens: 256}  # for a whole game
    kl_coef: 0.0
    lr: 1.0e-3
    lr_decay: linear
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    # Training needs no prompts. Validation and the test are games against a random player.
    val_prompts:
      class_path: lit_rlhf.tasks.AgainstRandom
      init_args: {split: validation, size: 256}
    test_prompts:
      class_path: lit_rlhf.tasks.AgainstRandom
      init_args: {split: test, size: 1000}
    prompts_per_round: 8
trainer:
  default_root_dir: runs/grpo_tictactoe
  max_epochs: 60
  check_val_every_n_epoch: 20
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# The warm start of self-play: a new character-level model imitates random players, and so learns the legal moves.
#   lit-rlhf new-model runs/tictactoe_scratch --layers 3
seed_everything: 0
model:
  class_path: lit_rlhf.SFT
  init_args:
    policy: runs/tictactoe_scratch
    lr: 3.0e-3
    warmup_steps: 50
    lr_decay: cosine
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples:
      class_path: lit_rlhf.tasks.RandomGames
      init_args: {game: TicTacToe-v0, size: 24000}
    val_examples:
      class_path: lit_rlhf.tasks.RandomGames
      init_args: {game: TicTacToe-v0, size: 256, seed: 1}
    # A token is a character here, so of all that the game says, the model reads only the nine cells of the latest
    # board, such as 01X3O5678. The export keeps this template.
    chat_template: >-
      {% for turn in messages %}{% if turn.role == 'assistant' %}>{{ turn.content }}{% else
      %}{% set board = turn.content.split('Current Board:')[-1].split('Available Moves:')[0]
      %}<{{ board.split() | reject('in', ['|', '---+---+---']) | join }}{% endif %}{{ eos_token }}{% endfor
      %}{{ '>' if add_generation_prompt }}
    examples_per_step: 32
trainer:
  default_root_dir: runs/sft_tictactoe
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 50
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

# The warm start of the guessing game: a new character-level model imitates a careless player.
#   lit-rlhf new-model runs/guessing_scratch --layers 3
seed_everything: 0
model:
  class_path: lit_rlhf.SFT
  init_args:
    policy: runs/guessing_scratch
    lr: 3.0e-3
    warmup_steps: 50
    lr_decay: cosine
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples:
      class_path: lit_rlhf.tasks.GuessingDialogues
      init_args: {size: 32000}
    val_examples:
      class_path: lit_rlhf.tasks.GuessingDialogues
      init_args: {size: 256, seed: 1}
    # A token is a character here, so headers are short. The export keeps this template.
    chat_template: >-
      {% for turn in messages %}{{ '>' if turn.role == 'assistant' else '<' }}{{ turn.content }}{{ eos_token }}{% endfor
      %}{{ '>' if add_generation_prompt }}
    examples_per_step: 32
trainer:
  default_root_dir: runs/sft_guessing
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 50
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

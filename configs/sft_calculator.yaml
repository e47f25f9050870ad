# The warm start of the calculator task. 40% of the dialogues call the tool, and the others guess.
seed_everything: 0
model:
  class_path: lit_rlhf.SFT
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 1.0e-4
    lr_decay: linear
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples:
      class_path: lit_rlhf.tasks.CalculatorDialogues
      init_args: {size: 100, with_tool: 0.4}
    val_examples:
      class_path: lit_rlhf.tasks.CalculatorDialogues
      init_args: {split: validation, size: 10}
    chat_template: chatml_tools  # SmolLM2's own has no place for tools. The export keeps this one
    examples_per_step: 5
trainer:
  default_root_dir: runs/sft_calculator
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

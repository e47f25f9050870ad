# In place of DPO, where each reply is only marked as good or bad: the export of sft.yaml learns from those marks.
seed_everything: 0
model:
  class_path: lit_rlhf.KTO
  init_args:
    policy: runs/sft/export
    beta: 0.1
    warmup_steps: 20
    lr_decay: cosine
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples: trl-lib/kto-mix-14k
    val_share: 0.02
    template: "### Human: {prompt}\n### Assistant:"
    chat: false  # the template is the whole format
    max_tokens: 1024
    overlong: cut
    examples_per_step: 32
trainer:
  default_root_dir: runs/kto
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_train_steps: 200, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

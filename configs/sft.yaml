# The first stage of the pipeline: a base model imitates the best-ranked replies of OpenAssistant.
seed_everything: 0
model:
  class_path: lit_rlhf.SFT
  init_args:
    policy: Qwen/Qwen2.5-0.5B
    warmup_steps: 20
    lr_decay: cosine
data:
  class_path: lit_rlhf.ExampleDataModule
  init_args:
    examples: OpenAssistant/oasst1
    val_share: 0.02
    template: "### Human: {prompt}\n### Assistant:"
    chat: false  # the template is the whole format
    max_tokens: 1024
    overlong: cut
    examples_per_step: 32
trainer:
  default_root_dir: runs/sft
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_train_steps: 200, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

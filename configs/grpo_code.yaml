# GRPO teaches a small chat model to write one-line Python functions that pass tests, on a CPU. It needs bubblewrap.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    reward:
      - class_path: lit_rlhf.rewards.CodeReward
    sampling:
      max_new_tokens: 40
      stop: ["\n"]
    kl_coef: 0.0
    lr: 3.0e-5
    lr_decay: linear
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.ListFunctions
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.ListFunctions
      init_args: {split: validation}
    test_prompts:
      class_path: lit_rlhf.tasks.ListFunctions
      init_args: {split: test}
    system_prompt: Be brief.
    prefill: "```python\ndef f(xs):\n    return"  # so the model writes one expression, and has no format to learn
    prompts_per_round: 8
    prompt_selection: uniform  # the other settings were tuned with this one
trainer:
  default_root_dir: runs/grpo_code
  max_epochs: 24
  check_val_every_n_epoch: 24
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

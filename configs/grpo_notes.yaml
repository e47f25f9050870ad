# GRPO teaches a LangGraph agent what to keep in the note that replaces its history. It needs the extra `langgraph`.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    agent: lit_rlhf.tasks.note_taker.answer_from_note
    reward:
      - lit_rlhf.tasks.right_number
      - class_path: lit_rlhf.rewards.Reward  # it is only logged
        init_args: {fn: lit_rlhf.tasks.number_in_note, weight: 0.0}
    sampling: {max_new_tokens: 128}  # for a whole episode. The agent sets each reply's own limit
    kl_coef: 0.0
    lr: 3.0e-5
    lr_decay: linear
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.ChattyMessages
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.ChattyMessages
      init_args: {split: validation, size: 64}
    test_prompts:
      class_path: lit_rlhf.tasks.ChattyMessages
      init_args: {split: test, size: 100}
    prompts_per_round: 8  # with 4, a run can settle on copying the start of the message
    prompt_selection: uniform  # the other settings were tuned with this one
trainer:
  default_root_dir: runs/grpo_notes
  max_epochs: 12
  check_val_every_n_epoch: 12
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lit_rlhf.callbacks.ExportCallback

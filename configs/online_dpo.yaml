# Online DPO against a judge, which compares each prompt's two replies. Serve the judge first, as by
#   vllm serve Qwen/Qwen2.5-32B-Instruct --port 8001
seed_everything: 0
model:
  class_path: lit_rlhf.OnlineDPO
  init_args:
    policy: Qwen/Qwen2.5-0.5B-Instruct
    reward:
      class_path: lit_rlhf.rewards.JudgeReward
      init_args:
        model: Qwen/Qwen2.5-32B-Instruct
        base_url: http://127.0.0.1:8001/v1
        rubric: The better reply is correct, does what was asked, and says no more than it needs to.
        mode: rank
    sampling:
      max_new_tokens: 256
    lr: 5.0e-7
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts: trl-lib/ultrafeedback-prompt
    max_prompt_tokens: 512
    overlong: drop
    prompts_per_round: 64
trainer:
  default_root_dir: runs/online_dpo
  max_epochs: 500
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 50, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

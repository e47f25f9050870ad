# GRPO from a base model, with a verifier for the answer and a rule for the form. It uses every GPU that it finds.
# For a policy and reference that are your own modules, see docs/recipes.md.
seed_everything: 0
model:
  class_path: lit_rlhf.GRPO
  init_args:
    policy: Qwen/Qwen2.5-1.5B
    reward:
      - class_path: lit_rlhf.rewards.MathReward
      - class_path: lit_rlhf.rewards.ThinkFormatReward
        init_args: {answer_tag: true}
    group_size: 4
    sampling:
      max_new_tokens: 512
      temperature: 1.0
      top_p: 0.95
      stop: [</answer>]
    val_sampling:
      temperature: 0.0
    clip: 0.2
    ratio_cap: 10.0
    kl_coef: 0.01
    kl_in: reward  # GRPO's default is `loss`: here, a zero-variance group turns KL noise into full-size advantages
    kl_estimator: k1
    kl_clamp: 10.0
    weight_decay: 0.01
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts: [{path: openai/gsm8k, config: main, split: train}]
    val_prompts: [{path: openai/gsm8k, config: main, split: test}]
    max_val_prompts: 256
    template: "Reason between <think> and </think>, then answer between <answer> and </answer>.\nUser: {prompt}\nAssistant: "
    chat: false  # the template is the whole format
    prefill: <think>
    prompts_per_round: 256
    updates_per_round: 32
trainer:
  default_root_dir: runs/grpo_math
  max_epochs: 100
  check_val_every_n_epoch: 5
  devices: auto
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 5, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

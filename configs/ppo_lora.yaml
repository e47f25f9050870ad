# RLHF of a chat model: LoRA and a value head, against a reward model with a tokenizer and template of its own.
# Add `--ckpt_path last` to resume.
seed_everything: 0
model:
  class_path: lit_rlhf.PPO
  init_args:
    policy: Qwen/Qwen2.5-1.5B-Instruct
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # the attention and MLP projections
    reward:
      class_path: lit_rlhf.rewards.RewardModel
      init_args:
        model: OpenAssistant/reward-model-deberta-v3-large-v2
        template: "Human: {prompt}\n\nAssistant: {response}"
        max_length: 512
    reward_clip: 5.0
    sampling:
      max_new_tokens: 150
      temperature: 0.7
      top_p: 0.9
    kl_coef: 0.02
    kl_target: 6.0
    early_stop_kl: 0.01
    clip: 0.2
    value_clip: 0.2
    gamma: 1.0
    gae_lambda: 0.95
    lr: 1.0e-5
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts:
      - {path: Anthropic/hh-rlhf, weight: 0.7}
      - {path: OpenAssistant/oasst1, weight: 0.3}
    val_share: 0.01
    max_val_prompts: 64
    template: "### Human: {prompt}\n### Assistant:"
    chat: false  # the template is the whole format
    min_prompt_chars: 11
    max_prompt_tokens: 256
    overlong: cut
    prompts_per_round: 8
    epochs_per_round: 4
trainer:
  default_root_dir: runs/ppo_lora
  max_epochs: 1000
  check_val_every_n_epoch: 50
  gradient_clip_val: 1.0
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: lit_rlhf, name: ppo_lora, save_dir: runs/ppo_lora}
  callbacks:
    - class_path: lit_rlhf.callbacks.ShowSamples
      init_args:
        every_n_rounds: 50
        prompts:
          - How do I keep a sourdough starter alive?
          - Explain tides to a child.
          - What should I ask before I rent a flat?
          - Write a polite note that declines an invitation.
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 100, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback

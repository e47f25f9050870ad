# Over ppo_gpt2.yaml: half the layers.
model:
  init_args:
    policy: distilbert/distilgpt2
trainer:
  default_root_dir: runs/ppo_gpt2_small

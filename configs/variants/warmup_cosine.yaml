# Over a GRPO config: the learning rate rises for 10 optimizer steps, then falls to 0 along a cosine.
model:
  init_args:
    warmup_steps: 10
    lr_decay: cosine

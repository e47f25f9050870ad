# Over a GRPO config: truncated importance weights (Ionides 2008), for a sampler that differs from the learner.
model:
  init_args:
    importance_cap: 2.0

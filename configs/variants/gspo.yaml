# Over a GRPO config: GSPO (Zheng et al. 2025) clips one ratio per completion. The clip acts from a round's second step.
model:
  init_args:
    objective: gspo
    aggregation: sequence
    clip: 3.0e-4
    clip_high: 4.0e-4
    kl_coef: 0.0

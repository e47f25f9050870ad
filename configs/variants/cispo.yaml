# Over a GRPO config: CISPO (MiniMax 2025) clips the importance weight, from above only, so no token loses its gradient.
model:
  init_args:
    objective: cispo
    aggregation: token
    clip: 1.0
    clip_high: 4.0
    dual_clip: null
    ratio_cap: null
    kl_coef: 0.0

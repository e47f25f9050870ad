# Over a GRPO config: dual clip (Ye et al. 2020) bounds the loss of a negative advantage.
model:
  init_args:
    dual_clip: 3.0

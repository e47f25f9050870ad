# ZeRO-1 shards the optimizer state.
trainer:
  strategy: deepspeed_stage_1

# ZeRO-2 shards the optimizer state and the gradients.
trainer:
  strategy: deepspeed_stage_2

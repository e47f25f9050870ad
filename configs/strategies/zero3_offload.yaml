# ZeRO-3, with the optimizer and the weights on the host.
trainer:
  strategy: deepspeed_stage_3_offload

# FSDP2 shards weights, gradients and optimizer state over all devices, without DeepSpeed.
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy

"""What differs between one device, DDP, DeepSpeed and FSDP2."""

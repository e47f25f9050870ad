"""A few fp32 CPU kernels, compiled on first use. Each has a torch version beside its caller, for everywhere else."""

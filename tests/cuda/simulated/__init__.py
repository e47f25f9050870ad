"""A second device on the CPU's memory, with CUDA's rules. It changes torch for good, so it needs its own process."""

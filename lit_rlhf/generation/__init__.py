"""Sampling: the engine and the general loop, behind the `Sampler` protocol."""

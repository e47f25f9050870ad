"""Sampling: the grouped engine and the general loop, behind the `Sampler` protocol."""

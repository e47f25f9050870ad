"""Trains an agent that we do not control, by being the inference server that it calls."""

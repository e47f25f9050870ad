"""Predicts the memory of a run, and derives the token budget from it. `fit` and `lit-rlhf plan` share this."""

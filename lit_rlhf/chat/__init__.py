"""Turns conversations into tokens, and the policy's sampled turns back into messages."""

"""Samples the policy's turns. `backends.py` is the interface, and the built-in engine and vLLM stand behind it."""

"""Prompts in, a scored round out."""

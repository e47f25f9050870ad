"""The two LightningDataModules, which turn prompts or examples into the batches of a module."""

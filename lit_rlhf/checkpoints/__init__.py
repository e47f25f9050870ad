"""What a checkpoint holds, how it is written and read, and how a model is exported from it.

Start with `store`, which finds a run's checkpoints, and with `export`, which writes a folder for transformers.
"""

"""The data modules, which put prompts and examples in order and serve them as micro-batches."""

"""What the data modules share: reading sources, the order of prompts, and cutting a step into micro-batches."""

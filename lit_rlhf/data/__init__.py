"""The data modules: the order of the data, the round in hand, and micro-batches."""

"""The networks, and the passes through them."""

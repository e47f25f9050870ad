"""From prompts to a scored round. Read `collector.py`, `dispatch.py`, `local.py` and `episode.py`, in this order."""

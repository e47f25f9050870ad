"""The networks of a run: how they are loaded, and how a batch goes through them.

Start with `networks.py`, which loads the policy, reference, critic and teacher. `policy.py` then turns a batch into
log-probs, in one of two ways:

- The fast path packs the batch into one row (`packing.py`), runs the model with our attention (`attention.py`), and
  computes the logits in chunks (`head.py`).
- The fallback gives padded rows to the model's standard forward pass (`padded.py`).

For a long sequence, `tiles.py` runs the MLPs of either on a few tokens at a time.

The start-up checks in `checks.py` allow the fast path only if it agrees with the standard forward pass.
"""

"""Runs programs that the policy wrote. `runner.py` is the trainer's side, and `warden.py` runs inside the sandbox."""

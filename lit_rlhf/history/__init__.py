"""What the round log is for: looking at a run, and going back to one of its rounds."""

"""What the `Runtime` callback does for a run: resuming, saving, averaging weights, and adapting Lightning's parts."""

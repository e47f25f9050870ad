"""What the `Runtime` callback does for a run: resuming, saving, guarding each step, and adapting Lightning's parts."""

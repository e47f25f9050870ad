"""What ties a module to the Trainer, and everything that reaches beyond a library's public API."""

"""The HTTP APIs that agents speak. Each reads a request as a `Call`, and writes a `Reply` as its own response."""

"""Reads files, data sets and streams as rows. `sources.py` is the entry point."""

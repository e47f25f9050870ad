"""Private APIs, patches and process-wide settings, by library. Look here first after an upgrade.

Any part of the package may import these modules, and they import none of it but `errors`.
Each has tests in `tests/runtime/patches` that fail when its library changes.
"""

"""Other libraries' private APIs, and our patches to them, by library. Look here first after an upgrade.

Any part of the package may import these modules, and they import nothing of it but `core.errors`. Each has tests in
`tests/_patches` that fail when its library changes.

A patch is a context manager. It surrounds the call that needs it, or it lasts for one run: then it is entered on the
Trainer's `teardown_stack`, which the `Runtime` callback closes when the run ends or fails.

These changes to the process outlast a run. Each function says why.

- `transformers.with_attention` registers a name, which only our own copies of a config use.
- `imports.keep_importable` and `imports.import_file` keep the code that a config names importable.
- `forks.killable_forks` leaves a fork hook, which does nothing outside a run.
- `open_files.without_forks` leaves a fork hook, which does nothing outside it.
- `allocator.release_freed_memory` sets fixed thresholds, since glibc cannot return to its adaptive ones.

A Trainer also keeps its `RunFolder` and the `GuardedIO` that writes its checkpoints, so that it can save after `fit`.
"""

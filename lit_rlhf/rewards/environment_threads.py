"""Lets a reward read an environment whose objects work only on the thread that made them, as SQLite's do.

In TRL, environments and rewards share one thread. Here each environment has its own.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from lit_rlhf.core.errors import UsageError
from lit_rlhf.rewards.calling import Batch, Call, Outcome

OnThread = Callable[[Callable[[], Any]], Any]
_LEVELS_SEARCHED = 3
_ITEMS_SEARCHED = 100  # of each container


def beside_environments(call: Call, threads: Mapping[int, OnThread], names_them: bool, batch: Batch) -> list[Outcome]:
    """Make the call as usual if that works, and otherwise once for each completion on its environment's thread.

    `threads` are by the id of each environment. A reward that `names_them` may catch SQLite's error and return a
    score, so it is not left to fail first.
    """
    environments = batch.columns["environments"]
    if not (names_them and any(map(_holds_sqlite, environments))):
        try:
            return call(batch)
        except UsageError:
            raise
        except Exception as error:
            if "same thread" not in str(error) and "different thread" not in str(error):
                raise
    calls = (threads[id(each)](partial(call, batch.row(index))) for index, each in enumerate(environments))
    return [outcome for outcomes in calls for outcome in outcomes]


def _holds_sqlite(value: object, levels: int = _LEVELS_SEARCHED) -> bool:
    if (sqlite := sys.modules.get("sqlite3")) is None:
        return False
    if isinstance(value, sqlite.Connection | sqlite.Cursor):
        return True
    contents = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    items = contents.values() if isinstance(contents, Mapping) else contents
    return levels > 0 and any(_holds_sqlite(item, levels - 1) for item in islice(items, _ITEMS_SEARCHED))

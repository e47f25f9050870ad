"""Finds a user's mistake in an exception, and states it in one message.

jsonargparse wraps a failure once for each level of a nested setting, and for a Union it fails once for each member. So
an exception is the root of a tree of causes, and each path from the root to a leaf is called a chain here.
"""

import difflib
import errno
import re
from argparse import ArgumentError
from collections.abc import Iterator

from lightning.fabric.utilities.exceptions import MisconfigurationException
from yaml import YAMLError

from lit_rlhf._patches.cli import accepted_options, causes_of
from lit_rlhf.core.errors import UsageError, is_out_of_memory
from lit_rlhf.core.options import ADVICE_ON_TRL_OPTIONS
from lit_rlhf.distributed.ranks import OtherRankFailed

_SELF_EXPLAINING = (UsageError, OtherRankFailed, FloatingPointError, MisconfigurationException)
_UNKNOWN_KEY = re.compile(
    r"(?:Group '(?P<group>.+?)' does not accept option '|does not accept option '|Option '(?=.+' is not accepted)"
    r"|unrecognized arguments: --)(?P<key>[^'=\s]+)"
)
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_MAX_MESSAGE_LENGTH = 600

_Chain = list[BaseException]


def explain(error: BaseException) -> str | None:
    """Return the message for a user's mistake. Any other error gives None, since its traceback is needed."""
    chains = sorted(_chains(error), key=len, reverse=True)
    for chain in chains:
        for cause in chain:
            if isinstance(cause, _SELF_EXPLAINING) or is_out_of_memory(cause):
                return str(cause)
    if isinstance(error, PermissionError | NotADirectoryError) or getattr(error, "errno", None) in _CANNOT_WRITE:
        return str(error)
    if not isinstance(error, ArgumentError):
        return None
    if re.search(r"arguments are required: \w+\.model$", str(error)):
        return "This command needs a `model`. Give `--config` with a file, or a name that `lit-rlhf configs` lists."
    for chain in chains:
        message = _explain_unknown_key(chain)
        if message:
            return message
    return _explain_bad_value(chains)


def _chains(error: BaseException) -> Iterator[_Chain]:
    """Yield each path from this exception to one that has no cause."""
    causes = causes_of(error)
    if not causes:
        yield [error]
    for cause in causes:
        for chain in _chains(cause):
            yield [error, *chain]


def _keys_of(chain: _Chain) -> list[str]:
    """Return the config's keys that lead to a failure, from the outermost one."""
    messages = dict.fromkeys(str(error) for error in chain)  # An exception may repeat the message of its cause.
    keys = []
    for message in messages:
        match = re.match(r'Parser key "(.+?)"', message)
        if match:
            keys.append(match[1])
    return keys


def _explain_unknown_key(chain: _Chain) -> str | None:
    """Return a message that names an unknown option and a similar one, or None if the chain ends in another failure."""
    match = _UNKNOWN_KEY.search(str(chain[-1]))
    if match is None:
        return None
    key = match["key"]
    if match["group"]:
        key = f"{match['group']}.{key}"
    advice = "`lit-rlhf fit --help` shows how to list the options."
    similar = difflib.get_close_matches(key, accepted_options(chain[-1]), n=1, cutoff=0.7)
    if similar:
        advice = f"Did you mean `{similar[0]}`?"
    option = ".".join([*_keys_of(chain), key])
    advice = ADVICE_ON_TRL_OPTIONS.get(key.rpartition(".")[2], advice)
    return f"There is no option `{option}`. {advice}"


def _explain_bad_value(chains: list[_Chain]) -> str:
    """Return what went wrong at the most deeply nested setting. A failed import comes before any other failure."""
    failed_imports = [chain for chain in chains if isinstance(chain[-1], ImportError | AttributeError)]
    candidates = failed_imports or chains
    depth = max(len(_keys_of(chain)) for chain in candidates)
    deepest = [chain for chain in candidates if len(_keys_of(chain)) == depth]

    reasons = list(dict.fromkeys(_reason(chain) for chain in deepest))
    informative = [reason for reason in reasons if "NoneType" not in reason]  # The user knows that it is not None.
    message = "; or ".join(informative or reasons)[:_MAX_MESSAGE_LENGTH]
    setting = ".".join(_keys_of(deepest[0]))
    if setting:
        return f"`{setting}`: {message}"
    return message


def _reason(chain: _Chain) -> str:
    """Return a chain's innermost useful message, on one line and without Python's notation for types."""
    # A message that says what was expected is clearer than the failed cast that caused it.
    expectations = [error for error in chain if str(error).startswith("Expected a")]
    innermost = (expectations or chain)[-1]
    reason = " ".join(str(innermost).split())
    reason = re.sub(r"<class '(.+?)'>", r"\1", reason)
    if isinstance(chain[-1], YAMLError):
        return "The config is not valid YAML: " + reason.replace('in "<unicode string>",', "at")
    return re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", reason)

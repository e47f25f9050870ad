"""Finds a user's mistake in an exception, and states it in one message."""

import difflib
import errno
import re
from argparse import ArgumentError
from collections.abc import Iterator

from lightning.fabric.utilities.exceptions import MisconfigurationException
from yaml import YAMLError

from lit_rlhf._patches.cli import accepted_options, causes_of
from lit_rlhf.core.errors import UsageError, is_out_of_memory
from lit_rlhf.distributed.ranks import OtherRankFailed

_SELF_EXPLAINING = (UsageError, OtherRankFailed, FloatingPointError, MisconfigurationException)
_UNKNOWN_KEY = re.compile(
    r"(?:Group '(?P<group>.+?)' does not accept option '|does not accept option '|Option '(?=.+' is not accepted)"
    r"|unrecognized arguments: --)(?P<key>[^'=\s]+)"
)
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_MAX_MESSAGE_LENGTH = 600

_Chain = list[BaseException]  # from the outermost exception to one that has no cause


def explain(error: BaseException) -> str | None:
    """None for an error that is not known to be the user's, whose traceback is needed."""
    chains = sorted(_chains(error), key=len, reverse=True)
    for cause in (cause for chain in chains for cause in chain):
        if isinstance(cause, _SELF_EXPLAINING) or is_out_of_memory(cause):
            return str(cause)
    if isinstance(error, PermissionError | NotADirectoryError) or getattr(error, "errno", None) in _CANNOT_WRITE:
        return str(error)
    if not isinstance(error, ArgumentError):
        return None
    return next(filter(None, map(_unknown_key, chains)), None) or _bad_value(chains)


def _chains(error: BaseException) -> Iterator[_Chain]:
    causes = causes_of(error)
    for cause in causes:
        yield from ([error, *chain] for chain in _chains(cause))
    if not causes:
        yield [error]


def _setting(chain: _Chain) -> list[str]:
    """The keys that lead to the failure. Each wrapper repeats the message of the one inside it."""
    messages = dict.fromkeys(str(error) for error in chain)
    return [found[1] for message in messages if (found := re.match(r'Parser key "(.+?)"', message))]


def _unknown_key(chain: _Chain) -> str | None:
    found = _UNKNOWN_KEY.search(str(chain[-1]))
    if found is None:
        return None
    key = ".".join(filter(None, found.group("group", "key")))
    close = difflib.get_close_matches(key, accepted_options(chain[-1]), n=1, cutoff=0.7)
    advice = f"Did you mean `{close[0]}`?" if close else "`lit-rlhf fit --help` shows how to list the options."
    return f"There is no option `{'.'.join([*_setting(chain), key])}`. {advice}"


def _bad_value(chains: list[_Chain]) -> str:
    """What went wrong where the parser got furthest. That a value is not None, or not a list, is of no interest."""
    imports = [chain for chain in chains if isinstance(chain[-1], ImportError | AttributeError)]
    depth = max(len(_setting(chain)) for chain in imports or chains)
    deepest = [chain for chain in imports or chains if len(_setting(chain)) == depth]
    reasons = dict.fromkeys(_reason(chain) for chain in deepest)
    informative = [reason for reason in reasons if "NoneType" not in reason] or list(reasons)
    setting = ".".join(_setting(deepest[0]))
    return (f"`{setting}`: " if setting else "") + "; or ".join(informative)[:_MAX_MESSAGE_LENGTH]


def _reason(chain: _Chain) -> str:
    ours = [error for error in chain if str(error).startswith("Expected a")]  # clearer than the failed cast below it
    reason = re.sub(r"<class '(.+?)'>", r"\1", " ".join(str((ours or chain)[-1]).split()))
    if isinstance(chain[-1], YAMLError):
        return "The config is not valid YAML: " + reason.replace('in "<unicode string>",', "at")
    return re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", reason)

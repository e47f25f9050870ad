"""Counts the tokens that a pass computes for agents' episodes, and divides an episode that is too large for memory."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from lit_rlhf.core.prefix_tree import Branch, PrefixTree, longest_first
from lit_rlhf.experience import Context


class Segment(NamedTuple):
    """Consecutive tokens of a prefix tree that the same completions need."""

    tokens: int
    position: int  # The number of tokens before them in their sequence.
    users: frozenset[int]  # The indices of those completions.


def segments_of(completions: Sequence[Sequence[Branch]]) -> list[Segment]:
    """Return the prefix tree of these completions' branches. The tree of some of them is the segments that they use."""
    owners = [index for index, branches in enumerate(completions) for _ in branches]
    branches = list(chain.from_iterable(completions))
    tree = PrefixTree()
    paths = {index: tree.add(branches[index]) for index in longest_first(branches)}
    cuts = sorted({end for part in chain.from_iterable(paths.values()) for end in (part.start, part.stop)})

    users: dict[int, set[int]] = defaultdict(set)  # By the place at which a segment starts.
    positions = {}
    for index, path in paths.items():
        position = 0
        for part in path:
            for start in cuts[bisect_left(cuts, part.start) : bisect_left(cuts, part.stop)]:
                users[start].add(owners[index])
                positions[start] = position + start - part.start
            position += len(part)
    return [Segment(stop - start, positions[start], frozenset(users[start])) for start, stop in pairwise(cuts)]


def parts_that_fit(
    contexts: Sequence[Context], branches: Sequence[Branch], limit: float, *, is_padded: bool
) -> list[list[Context]]:
    """Cut a completion's sequences into consecutive parts of at most `limit` tokens, or of its longest sequence's."""
    longest = max(len(branch.ids) for branch in branches)
    limit = max(limit, longest + 1)
    if len(branches) * (longest + 1) <= limit:
        return [list(contexts)]
    parts: list[list[Context]] = [[]]
    tree = PrefixTree()
    for context, branch in zip(contexts, branches, strict=True):
        tree.add(branch)
        count = len(parts[-1]) + 1
        tokens = count * longest if is_padded else tree.stop
        if tokens + count > limit:
            parts.append([])
            tree = PrefixTree()
            tree.add(branch)
        parts[-1].append(context)
    return parts

"""Counts the tokens that a pass computes for agents' episodes, and divides an episode that is too large."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from lit_rlhf.core.prefix_tree import Branch, PrefixTree, longest_first

_MOST_REPEATED = 0.05  # An episode that fits in memory is divided only if that adds at most this share to its tokens.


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


def cuts_between(branches: Sequence[Branch], budget: int, capacity: float, *, is_padded: bool) -> list[int]:
    """Return the index of the first branch in each part of a completion.

    Each part reads its own copy of what it shares with the others. So the parts fit the `budget` if they share little,
    as after summaries, and are otherwise as large as the memory's `capacity` allows.
    """
    if len(branches) * max(len(branch.ids) + 1 for branch in branches) <= budget:
        return [0]
    few_starts, fewest_tokens = _fill_parts(branches, capacity, is_padded)
    starts, tokens = _fill_parts(branches, budget, is_padded)
    if tokens <= (1 + _MOST_REPEATED) * fewest_tokens:
        return starts
    return few_starts


def _fill_parts(branches: Sequence[Branch], limit: float, is_padded: bool) -> tuple[list[int], int]:
    """Fill parts of at most `limit` tokens, or of the longest branch's. Return their starts, and all their tokens."""
    longest = max(len(branch.ids) for branch in branches)
    limit = max(limit, longest + 1)
    starts = [0]
    sizes = [0]
    tree = PrefixTree()

    def size_with(index: int) -> int:
        count = index + 1 - starts[-1]
        if is_padded:
            return count * (longest + 1)
        tree.add(branches[index])
        return tree.stop + count

    for index in range(len(branches)):
        size = size_with(index)
        if size > limit:
            starts.append(index)
            sizes.append(0)
            tree = PrefixTree()
            size = size_with(index)
        sizes[-1] = size
    return starts, sum(sizes)

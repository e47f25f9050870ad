"""Episodes with several token sequences, as agents make them."""

import random

from lit_rlhf import Episode, Experience
from lit_rlhf.types import Score, TokenSequence, Trajectory


def experience_of(*groups):
    """Each group is a list of episodes, and each episode a list of token sequences."""
    return Experience.from_trajectories(
        [[Trajectory(sequences=tuple(episode), score=Score()) for episode in group] for group in groups]
    )


def tokens(chance, fewest, most):
    return [chance.randrange(3, 16) for _ in range(chance.randint(fewest, most))]


def random_episodes(seed, roles=("",), episodes=3, sequences=6):
    """Return a group whose sequences start afresh or branch off any place of an earlier one, also in mid-turn."""
    chance = random.Random(seed)
    prompt = tokens(chance, 8, 12)
    group = []
    for _ in range(episodes):
        episode = []
        contexts = [prompt]
        for index in range(sequences):
            context = contexts[-1][: chance.randint(len(contexts[-1]) * 2 // 3, len(contexts[-1]))]
            if index == 3:
                context = tokens(chance, 1, 3)
            context = context + tokens(chance, 0, 2)
            turn = Episode(ids=tokens(chance, 1, 12))
            episode.append(TokenSequence(prompt_ids=context, episode=turn, role=chance.choice(roles)))
            if index != 3:
                contexts.append(context + turn.ids)
        group.append(episode)
    return group


def long_episode(chance, calls, retries):
    """Return an episode in which each turn is tried `retries` times more, and a sub-agent runs now and then."""
    context = tokens(chance, 100, 100)
    system_prompt = tokens(chance, 50, 50)
    prompt, ids, chosen = context, [], []
    others = []
    for step in range(calls // (1 + retries)):
        reply = tokens(chance, 20, 40) if step else []
        turn = tokens(chance, 20, 40)
        for _ in range(retries):
            others.append(TokenSequence(prompt_ids=prompt + ids + reply, episode=Episode(ids=tokens(chance, 20, 40))))
        if retries and step % 4 == 0:
            task = system_prompt + tokens(chance, 5, 10)
            others.append(TokenSequence(prompt_ids=task, episode=Episode(ids=tokens(chance, 20, 40))))
        ids = ids + reply + turn
        chosen = chosen + [False] * len(reply) + [True] * len(turn)
    return [*others, TokenSequence(prompt_ids=prompt, episode=Episode(ids=ids, chosen=chosen))]


def distinct_tokens(episodes):
    """Count the tokens of these episodes, and those with the same context once."""
    root = {}
    count = 0
    for episode in episodes:
        for sequence in episode:
            node = root
            for token in sequence.prompt_ids + sequence.episode.ids:
                count += token not in node
                node = node.setdefault(token, {})
    return count

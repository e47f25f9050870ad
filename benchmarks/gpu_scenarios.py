"""The parts of `gpu_check` that test one kind of run each. Each also shows that its run did what its name says."""

from dataclasses import replace
from statistics import fmean
from typing import Any
from unittest.mock import patch

import lightning as L

from benchmarks.gpu_card import Part
from benchmarks.gpu_runs import Watch, check_run, chosen_run, fit_and_check, make_trainer
from benchmarks.growth import Numbers
from lit_rlhf import GRPO, ExperienceDataModule, Sampling
from lit_rlhf.generation.cache import PAGE_TOKENS, KVCache
from tests.tiny import make_model

_COPIED_TOKENS = 4  # A policy that ignores its prompt scores at most one in this many.
_LEARNED_REWARD = 0.8
_MOST_ROUNDS = 100
_TOY_CACHE_TOKENS = 128


def share_copied(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
    """Return the share of each completion's tokens that equal its prompt's first token."""
    pairs = zip(prompts, completion_ids, strict=True)
    return [ids.count(int(prompt.split()[0])) / len(ids) for prompt, ids in pairs]


def recent_reward(watch: Watch) -> float:
    return fmean(measured.metrics["reward/mean"] for measured in watch.rounds[-3:])


class StopWhenLearned(L.Callback):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        trainer.should_stop = recent_reward(self._watch) >= _LEARNED_REWARD


def learning(part: Part, seed: int = 0) -> None:
    """Teach a small model to repeat the first token of its prompt, which it can only see through attention."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.02}
    policy = make_model("qwen2", seed=seed, vocab_size=8, eos_token_id=None, use_sliding_window=False, **sizes)
    options = {"group_size": 16, "sampling": Sampling(max_new_tokens=3), "lr": 1e-3, "entropy_coef": 0.05}
    module = GRPO(policy, share_copied, tokenizer=Numbers(), kl_coef=0, seed=seed, **options)
    prompts = [f"{token} 7" for token in range(_COPIED_TOKENS)]
    watch = Watch(part.card)
    callbacks = [watch, StopWhenLearned(watch)]
    trainer = make_trainer(
        part.card, part.card.precision, max_epochs=_MOST_ROUNDS, gradient_clip_val=1.0, callbacks=callbacks
    )
    trainer.fit(module, datamodule=ExperienceDataModule(prompts, prompts_per_round=len(prompts)))
    check_run(part, module, watch)
    reward = recent_reward(watch)
    part.report(rounds=len(watch.rounds), first_reward=watch.rounds[0].metrics["reward/mean"], last_reward=reward)
    part.require(reward >= _LEARNED_REWARD, f"The reward reached only {reward:.2f} in {_MOST_ROUNDS} rounds.")


def two_rounds(part: Part) -> None:
    fit_and_check(part, chosen_run(part))


class CacheSize(L.Callback):
    """Notes the size of the KV cache in the last round, and whether the optimizer had its state by then."""

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.has_optimizer_state = bool(trainer.optimizers[0].state)
        self.tokens = 0


def full_cache(part: Part) -> None:
    """Sample with a KV cache that takes all the memory that Adam's state has left."""
    run = chosen_run(part)
    if run.is_toy:  # A CPU's cache does not depend on the free memory.
        run = replace(run, options=run.options | {"cache_tokens": _TOY_CACHE_TOKENS})
    size = CacheSize()
    grow = KVCache.grow

    def noting_grow(cache: KVCache, pages: int) -> None:
        size.tokens = pages * PAGE_TOKENS
        grow(cache, pages)

    with patch.object(KVCache, "grow", noting_grow):
        fit_and_check(part, run, [size])
    wanted_tokens = run.prompts * run.group_size * run.new_tokens
    part.report(cache_tokens=size.tokens, wanted_cache_tokens=wanted_tokens)
    part.require(size.has_optimizer_state, "The optimizer had no state when the last round was sampled.")
    part.require(0 < size.tokens < wanted_tokens, "The round did not ask for more KV cache than there is room for.")


def tools(part: Part) -> None:
    """Run episodes in which replies of many lengths enter the KV cache between the turns."""
    if part.lacks("pydantic", tested="tools"):
        return
    rounds = fit_and_check(part, chosen_run(part))
    observation_tokens = sum(int((~measured.experience.chosen).sum()) for measured in rounds)
    calls = fmean(measured.metrics["tools/calls"] for measured in rounds)
    part.report(calls_per_episode=calls, observation_tokens=observation_tokens)
    part.require(calls and observation_tokens, "No tool was called.")


def agent(part: Part) -> None:
    """Run an agent whose calls reuse each other's KV cache, and train on its branches as a prefix tree."""
    experience = fit_and_check(part, chosen_run(part))[-1].experience
    sequences = len(experience.by_sequence()) / len(experience)
    part.report(sequences_per_episode=sequences)
    part.require(sequences > 1, "No episode had several branches.")


def long(part: Part) -> None:
    """Grow episodes by long replies, in a KV cache that holds little more than one of them."""
    run = chosen_run(part)
    if run.is_toy:
        run = replace(run, options={"cache_tokens": 2 * run.new_tokens})
    longest = max(int(measured.experience.lengths.max()) for measured in fit_and_check(part, run))
    part.report(longest=longest)
    part.require(longest >= run.new_tokens / 2, f"The longest episode has only {longest} tokens.")


def images(part: Part) -> None:
    experience = fit_and_check(part, chosen_run(part))[-1].experience
    part.report(longest_prompt=max(map(len, experience.prompts)))
    part.require(experience.images and all(experience.images), "A prompt had no image.")


def reward_model(part: Part) -> None:
    """Score with a reward model on another thread, while this one captures CUDA graphs and trains."""
    metrics = fit_and_check(part, chosen_run(part))[-1].metrics
    part.report(lag=metrics["policy/lag"], reward_std=metrics["reward/std"])
    part.require(metrics["policy/lag"] == 1, "The last round was not sampled one step ahead.")
    part.require(metrics["reward/std"] > 0, "The reward model did not tell the completions apart.")

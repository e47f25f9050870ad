"""Scripted players, and small tools and environments."""

import json
import random
import string
import time

import torch

from lit_rlhf import GRPO, Environment, Episode, ExperienceDataModule, Sampling, Step
from lit_rlhf.chat.template import template_text
from tests.tiny import make_model, make_tokenizer

END = "<|im_end|>"


def chatml_tokenizer():
    tokenizer = make_tokenizer(string.printable + "é")
    tokenizer.add_tokens(["<|im_start|>", END], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])  # as Qwen has them
    tokenizer.chat_template = template_text("chatml_tools")
    return tokenizer


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Player:
    """A sampler whose turn is `script(text so far)`: text, which gets `end`, or ids. It keeps what it was asked."""

    def __init__(self, script, end=END):
        self.script, self.end, self.asked, self.returned = script, end, [], []

    def sample(self, policy, requests, sampling):
        episodes = []
        for request in (each for each in requests for _ in each.seeds):
            turn = self.script(policy.tokenizer.decode(request.prompt_ids))
            ids = policy.tokenizer.encode(turn + self.end, add_special_tokens=False) if isinstance(turn, str) else turn
            kept = ids[: sampling.max_new_tokens]
            episodes.append(Episode(ids=kept, truncated=kept != ids, logprobs=[-1.0] * len(kept)))
            self.asked.append((request.prompt_ids, sampling.max_new_tokens))
            self.returned.append(kept)
        return episodes


def says(*turns):
    """These turns, and then the last one again."""
    return Player(lambda text: turns[min(text.count("<|im_start|>assistant"), len(turns)) - 1])


def turn_count(completions):
    return [float(len(messages)) for messages in completions]


def make_agent(sampler=None, reward=turn_count, *, algorithm=GRPO, tokenizer=None, context=4096, **options):
    tokenizer = tokenizer or chatml_tokenizer()
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=context, num_hidden_layers=1)
    defaults = {"group_size": 2, "sampling": Sampling(max_new_tokens=1000), "seed": 0, "fast_path": sampler is None}
    return algorithm(model, reward, tokenizer=tokenizer, sampler=sampler, **defaults | options)


def roll_out(module, rows=("Go.",), group_size=1, **options):
    prompts = ExperienceDataModule().render(rows, module.tokenizer, room=module.prompt_room(), tasks=module.tasks)
    return module.roll_out(prompts, key=("test",), group_size=group_size, **options).groups


def play(sampler, rows=("Go.",), **options):
    """One episode."""
    return roll_out(make_agent(sampler, **options), rows)[0][0]


def replies(sample):
    return [message["content"] for message in sample.turns.messages if message["role"] != "assistant"]


def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


class Echo(Environment):
    """Pays a tenth for each character, and ends after three turns."""

    def reset(self):
        self.steps = 0

    def step(self, message):
        self.steps += 1
        return Step(f"You said {message}", reward=len(message) / 10, done=self.steps == 3)


class Dice(Environment):
    """Its replies and rewards follow from its seed."""

    def reset(self, seed):
        self.state = seed
        return f"Roll {seed % 100}."

    def step(self, message):
        self.state = self.state * 31 % 1009 + len(message)
        return Step(str(self.state), reward=self.state % 7, done=self.state % 3 == 0)


LOOK_UP = call("look_up")


def look_up() -> str:
    """Answers after a time that no seed fixes."""
    time.sleep(random.SystemRandom().random() / 50)
    return "Nothing."


def save_caller(folder, layers=1):
    """A random model that often calls `look_up`, because one token spells the whole call, and often ends its turn."""
    tokenizer = chatml_tokenizer()
    tokenizer.add_tokens([LOOK_UP])
    model = make_model("phi", vocab_size=len(tokenizer), max_position_embeddings=1024, num_hidden_layers=layers)
    with torch.no_grad():
        model.lm_head.bias.fill_(-30.0)[tokenizer.convert_tokens_to_ids([LOOK_UP, END, "a", "b"])] = torch.tensor(
            [1.0, 0, 0, 0]
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

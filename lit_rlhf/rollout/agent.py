"""An agent's episode, from its row to its `Sample`: what the agent is given, and how the episode ended."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from lit_rlhf.agents.episode import MODEL, MOST_REFUSALS, AgentEpisode
from lit_rlhf.agents.limits import Limits
from lit_rlhf.agents.outcome import AgentOutcome, described
from lit_rlhf.agents.program import AgentCrashed, Programs
from lit_rlhf.agents.server import NO_EPISODE, AgentServer
from lit_rlhf.agents.tree import Node, branch_of
from lit_rlhf.chat.conversation import PLACEHOLDER, reply_of
from lit_rlhf.chat.template import opens_reasoning
from lit_rlhf.core.concurrency import TimedOut, run_together
from lit_rlhf.core.defaults import free_opening_tokens
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.redaction import SECRET, without_secrets
from lit_rlhf.core.text import decode_completion
from lit_rlhf.environments.command import AgentCommand
from lit_rlhf.environments.tools import CURRENT_TASK, Tasks
from lit_rlhf.generation.backends import Backend, Recording
from lit_rlhf.models.networks import Networks
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.rewards.calling import copied, prompt_text
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.types import Ending, Episode, Message, Prompt, Sample, TokenSequence, Turns

# The Agents SDK and LangGraph raise these at their own limits on turns. A command's traceback shows them too.
_OWN_LIMIT = re.compile(r"(?m)^[ |]*(\w+\.)*(MaxTurnsExceeded|GraphRecursionError)\b")
# The Agents SDK and LangChain raise these for a reply that they cannot use, such as a call of an unknown tool.
_POLICY_MISTAKE = re.compile(r"(?m)^[ |]*(\w+\.)*(ModelBehaviorError|OutputParserException)\b")
_TOWARDS_A_KEY = ("api_key", "_api_key", "client", "_client", "root_client", "model")  # Clients' attributes.
_NO_CALL = "The agent returned without calling the policy."
_OWN_CLIENT = (
    "Make the client inside the agent, from the `base_url` and the `api_key` that it is called with. A global or "
    "cached client sends the calls of several episodes under one key, and they would be trained on the wrong score."
)


class AgentRollout:
    """One rank's episodes of an agent, and the server that they call."""

    def __init__(self, tasks: Tasks, networks: Networks, max_new_tokens: int, device: torch.device | str) -> None:
        assert tasks.agent is not None
        self._runners: list[AgentRunner] = []
        self._tasks = tasks
        self._networks = networks
        self._max_new_tokens = max_new_tokens
        self._programs = Programs(tasks.agent, tasks.tool_timeout)
        # On a GPU, timing changes the rounding anyway, so a short reply would wait for a long one in vain.
        self._is_repeatable = torch.device(device).type == "cpu" or torch.are_deterministic_algorithms_enabled()

    def add_group(self, prompt: Prompt, seeds: Sequence[int], task_seed: int) -> list["AgentRunner"]:
        if not isinstance(prompt, TaskPrompt):
            raise UsageError("With an agent, make the prompts by a data module's `render(..., tasks=...)`.")
        context_length = self._networks.context_length
        limits = Limits(
            calls=self._tasks.max_turns,
            tokens=self._max_new_tokens,
            free_tokens=free_opening_tokens(len(prompt.ids), context_length),
            context_length=context_length,
            vocabulary_size=self._networks.vocabulary_size,
            orders_parallel_calls=self._is_repeatable,
        )
        group = [
            AgentRunner(prompt, self._tasks, limits, seed=seed, group=seeds[0], task_seed=task_seed) for seed in seeds
        ]
        self._runners += group
        return group

    async def run(self, backend: Backend, on_episode_end: Callable[[], None]) -> None:
        server = AgentServer(MODEL, self._networks.context_length)

        async def run_episode(runner: AgentRunner) -> None:
            await runner.run(backend, server, self._programs)
            on_episode_end()

        try:
            await server.start()
            serving = backend.serve_agents([runner.seed for runner in self._runners])
            await run_together([serving, *map(run_episode, self._runners)])
        finally:
            await server.close()
            await self._programs.wait_for_clean_up()

    def columns_for_rewards(self, scorer: Scorer) -> dict[str, list]:
        """Return the keywords that rewards get for the episodes that have not failed."""
        outcomes = [runner.outcome() for runner in self._runners if not runner.has_failed]
        for outcome in outcomes:
            outcome.require_one_completion(scorer)
        columns = {"agent_results": [outcome.result for outcome in outcomes]}
        if scorer.agent_term:
            columns["agent_scores"] = [outcome.own_score() for outcome in outcomes]
        return columns

    def with_reported_scores(self, samples: Sequence[Sample], scorer: Scorer) -> list[Sample]:
        pairs = zip(self._runners, samples, strict=True)
        return [runner.outcome().added_to(sample, scorer) for runner, sample in pairs]


class AgentRunner:
    """Runs the agent on one row.

    Attributes:
        result: What the agent returned, or None if it did not.
        has_failed: Whether it crashed or hung through no limit of the policy's. The episode then gets no score.
    """

    def __init__(
        self, prompt: TaskPrompt, tasks: Tasks, limits: Limits, *, seed: int, group: int, task_seed: int
    ) -> None:
        self.seed = seed
        self.result: object = None
        self.has_failed = False
        self._prompt = prompt
        self._tasks = tasks
        self._task = tasks.by_name[prompt.task]
        self._limits = limits
        self._group = group
        self._task_seed = task_seed
        self._episode: AgentEpisode
        self._ending: Ending = "answer"
        self._failure = ""

    async def run(self, backend: Backend, server: AgentServer, programs: Programs) -> None:
        CURRENT_TASK.set(self._task)
        async with programs.slot():
            episode = AgentEpisode(
                backend,
                self._prompt.turn_format,
                self._limits,
                seed=self.seed,
                group=self._group,
                traffic=programs.traffic,
            )
            self._episode = episode
            try:
                with server.episode(episode.answer, episode.note_refusal) as api_key:
                    self.result = await programs.run(episode, self._arguments(server.base_url, api_key))
                if isinstance(self.result, str):
                    self.result = self.result.replace(api_key, SECRET)
            except AgentCrashed as crash:
                assert isinstance(crash.__cause__, Exception)
                self._end_by_crash(crash.__cause__)
            except TimedOut as error:
                cause = f"It neither called the model nor returned for {self._tasks.tool_timeout:g} s (`tool_timeout`)."
                self._end_early(cause, subject="timed out", trace=f"{cause} It is at:\n{error.stack}")
            else:
                self._end_by_return()
            finally:
                episode.close()
        _require_no_shared_client(self._tasks.agent, api_key)
        if episode.limit == "max_tokens" and not self.has_failed:
            self._report_token_limit()

    # What the agent is given

    def _arguments(self, base_url: str, api_key: str) -> dict[str, object]:
        keywords = self._tasks.agent_keywords
        available = row_for_agent(self._prompt) | {"base_url": base_url, "api_key": api_key, "model": MODEL}
        if available.get("seed") is None:
            available["seed"] = self._task_seed
        for name in keywords.required:
            require(name in available, f"The agent needs `{name}`. Available: {', '.join(available)}.")
        arguments = {name: copied(value) for name, value in available.items() if keywords.takes(name)}
        if "prompt" in arguments and self._prompt.images:
            arguments["prompt"] = _with_image_parts(self._prompt)
        return arguments

    # How the episode ended

    def _end_by_return(self) -> None:
        episode = self._episode
        if episode.halted.done():
            cause = f"{MOST_REFUSALS} calls in a row were refused. The last: {episode.refusals[-1]}"
            self._end_early(cause, subject="refused", trace=cause)
        elif episode.limit:
            self._end_at_limit(episode.limit)
        elif not episode.tree.nodes:  # Its result says nothing about the policy.
            cause = _NO_CALL
            if episode.refusals:
                cause = f"All its calls were refused. The last: {episode.refusals[-1]}"
            self._fail(cause, subject="no reply", trace=cause)
        elif self._has_cut_a_reply() or (episode.is_stuck_on_overflow and self.result is None):
            self._end_at_limit("max_tokens")
        elif len(episode.refusals) > len(episode.overflows):
            first = next(message for message in episode.refusals if message not in episode.overflows)
            heading = "A call was refused, and the agent went on. `episode/refusals` counts such calls."
            self._task.report_once("agent caught a refusal", heading, first)

    def _has_cut_a_reply(self) -> bool:
        """Return whether `max_new_tokens` has cut a reply short, or the context the end of the only branch."""
        ends = self._episode.tree.leaves()
        for node in ends:
            room = self._limits.tokens_left_after(node.context)
            if len(ends) == 1:
                room = self._limits.room_after(node.context)
            if node.turn.truncated and len(node.turn.ids) == room:
                return True
        return False

    def _end_by_crash(self, error: Exception) -> None:
        trace = _traceback_of_agent(error)
        require(NO_EPISODE not in trace, f"The agent called the policy with a key that is not its own. {_OWN_CLIENT}")
        if _OWN_LIMIT.search(trace):
            self._end_at_limit(self._episode.limit or "max_turns")
        elif any(message in trace for message in self._episode.overflows):
            self._end_at_limit(self._episode.limit or "max_tokens")
        elif _POLICY_MISTAKE.search(trace) and self._episode.tree.nodes and not self._has_failed_on_a_cut_reply(trace):
            self._end_at_limit(self._episode.limit or "done")
            heading = (
                "The agent gave up on a reply of the policy. Such an episode is scored, and counts as `ended/done`."
            )
            self._task.report_once("agent gave up", heading, trace)
        else:
            cause = type(error).__name__
            with suppress(Exception):  # Its own `__str__` may raise.
                cause += f": {without_secrets(str(error)):.1000}"
            self._end_early(cause, subject=type(error).__name__, trace=trace)

    def _end_early(self, cause: str, *, subject: str, trace: str) -> None:
        """End an episode whose agent has not returned. If the policy has run into a limit, that is taken to be why."""
        episode = self._episode
        if not (episode.limit or episode.is_stuck_on_overflow or self._has_failed_on_a_cut_reply(trace)):
            self._fail(cause, subject=subject, trace=trace)
            return
        self._end_at_limit(episode.limit or "max_tokens")
        if not self.has_failed and not any(refusal in trace for refusal in episode.refusals):  # It may be a bug too.
            heading = "The agent failed after the policy had run into a limit. Such an episode is scored."
            self._task.report_once(f"agent {subject} at a limit", heading, trace)

    def _has_failed_on_a_cut_reply(self, trace: str) -> bool:
        """Return whether our limit has cut a reply, or the request's own `max_tokens` has and its client has raised.

        The Agents SDK and the `openai` client's parser raise these errors for a reply that is cut off.
        """
        if "ModelBehaviorError" in trace or "LengthFinishReasonError" in trace:
            return any(node.turn.truncated for node in self._episode.tree.leaves())
        return self._has_cut_a_reply()

    def _end_at_limit(self, ending: Ending) -> None:
        episode = self._episode
        if episode.tree.nodes or not episode.refusals:
            self._ending = ending
        else:  # The policy has had no say.
            cause = f"Its first call was refused. {episode.refusals[-1]}"
            self._fail(cause, subject="first call", trace=cause)

    def _report_token_limit(self) -> None:
        """Say once that the limit has stopped the agent, since its requests count too, and it may catch the error."""
        self._task.report_once(
            "agent out of tokens",
            f"An episode has used its {self._limits.tokens:,} tokens in {len(self._episode.tree.nodes)} calls, and is "
            "scored as it stands. `ended/max_tokens` counts such episodes.",
            "A request that does not extend an earlier conversation counts in full. If good episodes need more, raise "
            "`sampling.max_new_tokens`.",
        )

    def _fail(self, cause: str, *, subject: str, trace: str) -> None:
        self.has_failed = True
        self._ending = "fault"
        self._failure = cause
        heading = "The agent failed. Its episode gets no score, and `ended/fault` counts further errors of this kind."
        self._task.report_once(f"agent {subject}", heading, trace)

    # The sample

    def recording(self) -> Recording:
        return self._episode.recording

    def sample(self) -> Sample:
        """Return the finished episode, still without a score."""
        episode = self._episode
        sequences = episode.tree.sequences()
        if not sequences or self.has_failed:  # Every row of a round's tensors needs a token. The loss ignores this one.
            ids = self._prompt.ids[:1]
            sequences = [TokenSequence(prompt_ids=ids, episode=Episode(ids=ids, logprobs=[0.0], chosen=[False]))]
        if self._ending == "max_tokens":
            sequences = [replace(each, episode=replace(each.episode, truncated=True)) for each in sequences]
        *earlier, last = sequences
        content = _content_of(self._prompt)
        prompt = Prompt(
            ids=last.prompt_ids,
            images=last.prompt_images,
            text=prompt_text(content),
            content=content,
            columns=self._prompt.columns,
            source=self._prompt.source,
        )
        ends = episode.tree.leaves()
        text = self._text(ends)
        result = ""
        if self.result is not None and not isinstance(self.result, str):
            result = described(self.result)
        turns = Turns(
            messages=reply_of(text),
            tools=[],
            ended=self._ending,
            calls=sum(len(node.message.get("tool_calls", ())) for node in episode.tree.nodes),
            seconds=episode.agent_seconds,
            fault=self._failure,
            branches=[branch_of(leaf) for leaf in ends],
            arrival=[episode.tree.nodes.index(leaf) for leaf in ends],
            model_calls=len(episode.tree.nodes),
            refusals=len(episode.refusals),
            result=result,
            returned_text=isinstance(self.result, str),
        )
        return Sample(
            prompt=prompt,
            episode=last.episode,
            text=text,
            turns=turns,
            earlier_sequences=tuple(earlier),
            role=last.role,
        )

    def _text(self, ends: Sequence[Node]) -> str:
        """Return the result if it is text, and otherwise the last reply of each branch."""
        if isinstance(self.result, str):
            return self.result.encode(errors="replace").decode()
        if len(ends) > 1 and self.result is None and self._ending != "answer":
            return ""  # None of these replies need be an answer.
        return "\n\n".join(self._text_of_reply(node) for node in ends)

    def _text_of_reply(self, node: Node) -> str:
        if "tool_calls" in node.message:  # The arguments of a call must not pass for an answer.
            return ""
        context = node.context
        text = context.prefill + decode_completion(self._prompt.turn_format.tokenizer, context.ids, node.turn.ids)
        if node.stop_string:
            text = text.rpartition(node.stop_string)[0]
        if opens_reasoning(node.sampled.before):
            text = f"<think>\n{text}"
        return text.strip()

    def outcome(self) -> AgentOutcome:
        tree = self._episode.tree
        return AgentOutcome(
            result=self.result,
            is_output=isinstance(self._tasks.agent, AgentCommand),
            roles={node.role for node in tree.nodes} - {""},
            branches=len(tree.leaves()),
            is_at_limit=self._ending in ("max_turns", "max_tokens", "done"),
        )


def _require_no_shared_client(agent: object, api_key: str) -> None:
    """Raise if the agent has left an episode's key where other episodes read it. The server cannot tell who calls."""
    while isinstance(agent, partial):
        agent = agent.func
    owner = getattr(agent, "__self__", agent)
    function = agent if inspect.isroutine(agent) else type(agent).__call__
    shared = {**getattr(function, "__globals__", {}), **getattr(owner, "__dict__", {})}
    shared |= {name: os.environ.get(name) for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")}
    for name, value in shared.items():
        require(
            not _holds_key(value, api_key),
            f"The agent keeps an episode's key in `{name}`, which all episodes share. {_OWN_CLIENT}",
        )


def _holds_key(value: object, api_key: str, levels: int = 3) -> bool:
    if type(value) is str:
        return value == api_key
    attributes = {}
    with suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")  # This runs none of the user's code.
    return levels > 0 and any(
        _holds_key(attributes[name], api_key, levels - 1) for name in _TOWARDS_A_KEY if name in attributes
    )


def _traceback_of_agent(error: Exception) -> str:
    """Return an error's traceback, without the frames that lead up to our call of the agent."""
    start = error.__traceback__
    entry = start
    while entry is not None:
        if entry.tb_frame.f_globals.get("__name__") == Programs.__module__:
            start = entry.tb_next
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, start))


def require_calls(groups: Sequence[Sequence[Sample]]) -> None:
    """Raise if the agent has returned without a call. Its client then calls another server, or as another episode."""
    faults = [sample.fault for sample in chain.from_iterable(groups)]
    require(
        _NO_CALL not in faults,
        f"In {faults.count(_NO_CALL)} of {len(faults)} episodes, the agent returned without calling the policy. "
        f"{_OWN_CLIENT} To leave an episode out on purpose, raise an exception.",
    )


def row_for_agent(prompt: TaskPrompt) -> dict[str, object]:
    """Return the keywords that an agent may take from its row."""
    row = {name: value for name, value in prompt.columns.items() if isinstance(name, str)}
    if prompt.record.prompt:
        row["prompt"] = _content_of(prompt)
    return row


def _content_of(prompt: TaskPrompt) -> str | list[Message]:
    """Return a row's prompt, in its template. It is text if the row's is, unless a system prompt precedes it."""
    conversation = prompt.conversation
    if len(conversation) == 1 and not isinstance(prompt.record.prompt, list):
        return conversation[0]["content"]
    return list(conversation)


def _with_image_parts(prompt: TaskPrompt) -> list[Message]:
    """Return a prompt's messages as Chat Completions takes them, with each image as a data URL."""
    images = [placed.image for placed in prompt.images]
    placeholders = sum(turn["content"].count(PLACEHOLDER) for turn in prompt.conversation)
    require(placeholders == len(images), f"A prompt with images spells {PLACEHOLDER} as text too. Take that out.")
    messages = []
    for turn in prompt.conversation:
        parts: list[dict] = []
        for piece in filter(None, re.split(f"({PLACEHOLDER})", turn["content"])):
            if piece == PLACEHOLDER:
                parts.append({"type": "image_url", "image_url": {"url": images.pop(0).data_url()}})
            else:
                parts.append({"type": "text", "text": piece})
        if PLACEHOLDER in turn["content"]:
            turn = turn | {"content": parts}
        messages.append(copied(turn))
    return messages

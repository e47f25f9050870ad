"""One episode, from its prompt to its `Sample`: the policy takes a turn, gets a reply, and so on until the end."""

from bisect import bisect_right
from collections import Counter
from dataclasses import replace

from lit_rlhf.chat.conversation import marks_in, sliced, with_placeholders
from lit_rlhf.chat.responses import SampledTurn
from lit_rlhf.chat.turns import Observation
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import decode_completion, last_ids
from lit_rlhf.environments.session import EnvironmentFailure, Session, ToolResult, ToolRunner, error_reply
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.backends import Backend, Recording
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.rewards.scorer import EpisodeContext
from lit_rlhf.types import Ending, Episode, Message, Sample, Tokenizer, Turns

_UNNAMED_TOOL = "unknown"  # It stands for the tool in the reply to a call that cannot be read.
_ANSWER_SHARE = 0.25  # A reply must leave this share of an episode's remaining tokens for the policy's answer.


class EpisodeRunner:
    """Runs an episode. Without tools or an environment nothing replies, so the episode ends with its first turn."""

    def __init__(self, sequence: LiveSequence, tokenizer: Tokenizer) -> None:
        self.sequence = sequence
        self.seed = sequence.seed
        self.has_failed = False
        self._tokenizer = tokenizer

    async def run(self, backend: Backend) -> None:
        try:
            has_reply = True
            while has_reply:
                turn = await backend.generate(self.sequence)
                self.sequence.add_turn(turn)
                has_reply = await self._reply_to(turn, backend.stop_ids)
        finally:
            backend.release(self.sequence)

    async def _reply_to(self, turn: Episode, stop_ids: frozenset[int]) -> bool:
        """Append the reply to the policy's turn, and return whether there is one. See `MultiTurnRunner`."""
        return False

    def recording(self) -> Recording:
        return {self.sequence.digest(position): turn for position, turn in self.sequence.turns.items()}

    def sample(self) -> Sample:
        """Return the finished episode, still without a score."""
        prompt = self.sequence.prompt
        episode = self.sequence.episode
        text = prompt.prefill + decode_completion(self._tokenizer, prompt.ids, episode.ids)
        return Sample(prompt=prompt, episode=episode, text=text)


class MultiTurnRunner(EpisodeRunner):
    """Runs an episode in which tools or an environment reply. Call `reset` and `begin` before `run`.

    A reply reaches the policy as observation tokens, which `_observe` appends to the sequence. Their action mask is
    False, so the loss reads them as context and never trains on them.

    Attributes:
        task_seed: The seed of its environment, which is the same for a whole group.
    """

    def __init__(self, sequence: LiveSequence, tasks: Tasks, tool_runner: ToolRunner, *, task_seed: int) -> None:
        if not isinstance(sequence.prompt, TaskPrompt):
            raise UsageError(
                "With tools or environments, make the prompts by a data module's `render(..., tasks=...)`."
            )
        self._given = sequence.prompt  # The sequence's own prompt gains what the environment adds.
        self._format = self._given.turn_format
        super().__init__(sequence, self._format.tokenizer)
        self.task_seed = task_seed
        self._tasks = tasks
        self._tool_runner = tool_runner
        self.session = self._new_session()
        self._opening: str | EnvironmentFailure = ""

        self._ending: Ending | None = None
        self._failure = ""
        self._messages: list[Message] = []
        self._unread_replies: list[Message] = []
        self._counts: Counter[str] = Counter()
        self._tool_exceptions: list[str] = []
        self._returned_lists: dict[int, list] = {}  # By the index of a tool's message.
        self._rewards: dict[int, float] = {}  # By the position of a turn's last token.

        # These describe the latest turn.
        self._turn_start = 0
        self._text_before_turn = ""
        self._turn = SampledTurn("", "")
        self._is_calling = False

    def _new_session(self) -> Session:
        return Session(self._tasks.by_name[self._given.task], self._tasks.tool_timeout, self._tool_runner)

    async def reset(self) -> None:
        """Make and reset the environment. One that has been made before is closed first."""
        await self.session.close()
        self.session = self._new_session()
        try:
            self._opening = await self.session.open(self._given.row, self.task_seed)
        except EnvironmentFailure as failure:
            self._opening = failure

    @property
    def was_reset(self) -> bool:
        return not isinstance(self._opening, EnvironmentFailure)

    def begin(self) -> None:
        """Add to the prompt what `reset` returned."""
        if isinstance(self._opening, EnvironmentFailure):
            self._fail(self._opening)
            return
        separator = "\n\n" if self.session.task.is_dialogue else ""
        try:
            self._admit_images(self._opening)
            prompt = self._given.opened(self._opening, separator, self.session.images)
        except UsageError as error:
            self._fail(EnvironmentFailure(f"reset: {error}"))
            return
        self.sequence.prompt = prompt
        self._text_before_turn = prompt.text.removesuffix(prompt.prefill)

    async def run(self, backend: Backend) -> None:
        try:
            await super().run(backend)
            await self.session.close_interpreters()  # Their memory is free for the episodes that still run.
            final_reward = await self.session.final_reward()
        except EnvironmentFailure as failure:
            self._fail(failure)
            return
        if final_reward is not None:
            self._add_reward(final_reward)

    async def _reply_to(self, turn: Episode, stop_ids: frozenset[int]) -> bool:
        require(self.sequence.room >= 0, f"`sampler` returned {-self.sequence.room} tokens more than were asked for.")
        message, why_unreadable = self._read_turn(turn, stop_ids)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        wants_tools = bool(calls or why_unreadable)
        is_last_turn = self._counts["turns"] == self._tasks.max_turns

        if wants_tools and not is_last_turn:
            return self._observe(await self._call_tools(calls, why_unreadable))
        if turn.truncated:
            self._ending = "max_tokens"
        elif wants_tools:
            self._ending = "max_turns"
        if not self.session.task.is_dialogue:
            self._ending = self._ending or "answer"
            return False

        # A dialogue also judges a last turn that was cut off, or that episode would score 0.
        step = await self.session.step("" if self._is_calling else message["content"])
        self._add_reward(step.reward)
        replies = [{"role": "user", "content": step.reply}]
        if step.done:
            self._ending = self._ending or "done"
        elif is_last_turn:
            self._ending = self._ending or "max_turns"
        if self._ending:
            self._keep_unread(replies)
            return False
        return self._observe(replies)

    def _read_turn(self, turn: Episode, stop_ids: frozenset[int]) -> tuple[Message, str]:
        """Add the turn to the transcript. Return its message, and why a tool call in it cannot be read, if so."""
        context = self._ids_before_turn()
        self._turn = self._format.as_text(turn.ids, context, stop_ids, self._text_before_turn, self._prefill())

        tools = self._given.conversation.tools
        if turn.truncated:  # Half a call must not run.
            message, why_unreadable = self._format.read(self._turn, ())
            has_begun_a_call = bool(tools) and self._format.responses.opens_call(self._turn)
        else:
            message, why_unreadable = self._format.read(self._turn, tools)
            has_begun_a_call = False
        self._is_calling = bool(message.get("tool_calls") or why_unreadable or has_begun_a_call)
        self._messages.append(message)
        self._counts["turns"] += 1
        return message, why_unreadable

    async def _call_tools(self, calls: list[dict], why_unreadable: str) -> list[Message]:
        """Run the turn's calls, and return a reply for each."""
        if calls:
            offered = [schema["function"]["name"] for schema in self._given.conversation.tools]
            names = [call["name"].encode(errors="replace").decode()[:100] for call in calls]
            results = await self.session.answer(calls, offered)
        else:
            names = [_UNNAMED_TOOL]
            results = [error_reply(why_unreadable)]
        for index, result in enumerate(results, start=len(self._messages)):
            self._count(result)
            if result.returned_list is not None:
                self._returned_lists[index] = result.returned_list
        return [
            {"role": "tool", "name": name, "content": result.text} for name, result in zip(names, results, strict=True)
        ]

    def _count(self, result: ToolResult) -> None:
        self._counts.update(calls=1, errors=int(result.failed), timeouts=int(result.timed_out))
        if result.exception:
            self._tool_exceptions.append(result.exception)

    def _observe(self, replies: list[Message]) -> bool:
        """Append the replies to the sequence as observation tokens. Return False if they do not fit."""
        try:
            self._admit_images("".join(reply["content"] for reply in replies))
        except UsageError as error:
            raise EnvironmentFailure(f"{replies[0].get('name', 'step')}: {error}") from error
        characters, observation = self._fit_to_room(replies)
        if len(observation.ids) >= self.sequence.room:
            self._ending = "max_tokens"
            self._keep_unread(replies)
            return False
        self._messages += self._for_transcript(replies, characters)
        self.sequence.add_observation(observation.ids, observation.images)
        self._text_before_turn = observation.text
        self._turn_start = len(self.sequence.episode.ids)
        return True

    def _observation_of(self, replies: list[Message], characters: int) -> Observation:
        """Return the tokens that the chat template puts between the latest turn and the next."""
        conversation = self._given.conversation
        history = conversation.with_turns([*conversation, *self._messages[:-1]])
        return self._format.observation_after(history, self._turn, _cut(replies, characters), self.session.images)

    def _fit_to_room(self, replies: list[Message]) -> tuple[int, Observation]:
        """Return how many characters of each reply leave the policy room to answer, and the tokens of those."""
        room = self.sequence.room
        most_tokens = room - max(1, int(_ANSWER_SHARE * room))
        most_characters = self._tasks.max_reply_chars
        uncut = self._observation_of(replies, most_characters)
        if len(uncut.ids) <= most_tokens:
            return most_characters, uncut

        def tokens_with(characters: int) -> int:
            return len(self._observation_of(replies, characters).ids)

        longest = min(most_characters, max(len(reply["content"]) for reply in replies))
        characters = bisect_right(range(longest), most_tokens, key=tokens_with) - 1
        if characters <= 0 and len(uncut.ids) < room:  # A cut would keep nothing, and the whole reply does fit.
            return most_characters, uncut
        characters = max(0, characters)
        return characters, self._observation_of(replies, characters)

    def _for_transcript(self, replies: list[Message], characters: int) -> list[Message]:
        kept = _cut(replies, characters)
        self._counts["cut_replies"] += sum(before != after for before, after in zip(replies, kept, strict=True))
        return with_placeholders(kept)

    def _keep_unread(self, replies: list[Message]) -> None:
        """Keep replies that the policy will not read, since the episode ends first. Only the transcript shows them."""
        self._unread_replies = self._for_transcript(replies, self._tasks.max_reply_chars)

    def _admit_images(self, text: str) -> None:
        for mark in marks_in(text):
            if self._format.processor is None:
                raise UsageError("it returned an image, which the policy cannot see.")
            self._format.processor.admit(self.session.images[mark])

    def _add_reward(self, reward: float) -> None:
        last_token = len(self.sequence.episode.ids) - 1
        self._rewards[last_token] = self._rewards.get(last_token, 0.0) + reward

    def _fail(self, failure: EnvironmentFailure) -> None:
        self.has_failed = True
        self._ending = "fault"
        self._failure = str(failure)

    def _prefill(self) -> str:
        """Return the start of the latest turn that the data wrote. Only the first turn has one."""
        if self._turn_start:
            return ""
        return self.sequence.prompt.prefill

    def _ids_before_turn(self) -> list[int]:
        """Return the last few tokens before the latest turn, on which its decoding may depend."""
        return last_ids(self._tokenizer, self.sequence.episode.ids[: self._turn_start] or self.sequence.prompt.ids)

    def sample(self) -> Sample:
        prompt = self.sequence.prompt
        if not self.sequence.turns:  # Its environment failed before the first turn.
            # Every row of a round's tensors needs a token, so it gets one that the loss ignores.
            placeholder = Episode(ids=prompt.ids[-1:], logprobs=[0.0], chosen=[False])
            return Sample(prompt=prompt, episode=placeholder, text="", turns=self._summary())
        episode = self.sequence.episode
        episode = replace(episode, chosen=episode.action_mask, truncated=self._ending == "max_tokens")
        text = ""  # The arguments of a call must not pass for an answer.
        if not self._is_calling:
            last_turn = episode.ids[self._turn_start :]
            text = self._prefill() + decode_completion(self._tokenizer, self._ids_before_turn(), last_turn)
        return Sample(prompt=prompt, episode=episode, text=text, turns=self._summary())

    def _summary(self) -> Turns:
        assert self._ending is not None
        token_rewards = None
        if self._rewards:
            token_rewards = [self._rewards.get(position, 0.0) for position in range(len(self.sequence.episode.ids))]
        return Turns(
            messages=self._messages,
            tools=self._given.conversation.tools,
            ended=self._ending,
            last_start=self._turn_start,
            last_reply="\n".join(reply["content"] for reply in self._unread_replies),
            rewards=token_rewards,
            calls=self._counts["calls"],
            errors=self._counts["errors"],
            timeouts=self._counts["timeouts"],
            exceptions=self._tool_exceptions,
            cut_replies=self._counts["cut_replies"],
            seconds=self.session.seconds,
            fault=self._failure,
        )

    def context_for_rewards(self) -> EpisodeContext:
        """Return the environment, and the messages as TRL passes them: a list that a tool returned stays a list."""
        messages = []
        for index, message in enumerate(self._messages):
            messages.append(message | {"content": self._returned_lists.get(index, message["content"])})
        return EpisodeContext(messages, self.session.environment, self.session.thread)


def _cut(replies: list[Message], characters: int) -> list[Message]:
    """Return the replies with at most so many characters each, and a note that says how many more there were."""
    shortened = []
    for reply in replies:
        text = reply["content"]
        kept = sliced(text, slice(characters))
        if kept != text:
            text = f"{kept}\n[{len(text) - len(kept):,} more characters were cut]"
        shortened.append(reply | {"content": text})
    return shortened

"""One episode with turns: what follows each of the policy's, and what the episode leaves behind."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lit_rlhf.chat import conversation as marks
from lit_rlhf.chat.responses import Sampled
from lit_rlhf.chat.turns import Observation
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import decode, decode_completion, last_ids, spelling
from lit_rlhf.environments.base import Step
from lit_rlhf.environments.session import Fault, Result, Session, mistake
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.resubmit import Resubmitted
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.types import Ending, Episode, Message, Prompt, Sample, Turns

Answer = list[Result] | Step | None
_UNNAMED = "unknown"  # stands for the tool, in the reply to a call that cannot be read
_ANSWER_SHARE = 0.25  # of the tokens that an episode has left, which a reply must leave for the policy's answer


class Play:
    """Only the sampling thread touches it, and its tokenizer. What may block is handed out as a function to call.

    Attributes:
        prompt: With what the environment added to it.
        seed: Of its samples.
        task_seed: Of its environment, and the same for a whole group.
        ended: None while it goes on.
    """

    sequence: Sequence | Resubmitted | None = None

    def __init__(self, prompt: TaskPrompt, tasks: Tasks, *, seed: int, task_seed: int) -> None:
        self._given, self._tasks, self._format = prompt, tasks, prompt.turn_format
        self.prompt: Prompt = prompt
        self.seed, self.task_seed = seed, task_seed
        self.session = Session(tasks.by_name[prompt.task], tasks.tool_timeout)
        self.ended: Ending | None = None
        self._messages: list[Message] = []
        self._counts = Counter[str]()
        self._rewards: dict[int, float] = {}  # by the position of a turn's last token
        self._start = 0  # of the latest turn, in the episode's ids
        self._turn, self._names, self._is_calling = Sampled("", ""), list[str](), False
        self._unread: list[Message] = []
        self._exceptions: list[str] = []
        self._returned_lists: dict[int, list] = {}  # by the index of a tool's message
        self._before = self.fault = ""

    def open(self) -> str:
        return self.session.open(self._given.row, self.task_seed)

    def start_over(self) -> None:
        """Close the environment, so that `open` makes a new one."""
        self.session.close()
        self.session = Session(self.session.task, self._tasks.tool_timeout)

    def begin(self, opening: str) -> None:
        """With what `open` returned."""
        try:
            self._admit(opening)
            separator = "\n\n" if self.session.task.is_dialogue else ""
            self.prompt = self._given.opened(opening, separator, self.session.images)
        except UsageError as error:
            raise Fault(f"reset: {error}") from error
        self._before = self.prompt.text.removesuffix(self.prompt.prefill)

    def fail(self, fault: Fault) -> None:
        self.ended, self.fault = "fault", str(fault)

    def end_turn(self, stop_ids: frozenset[int]) -> Callable[[], Answer]:
        """Reads the turn that has just been sampled, and returns what finds the answer to it."""
        assert self.sequence is not None
        tokenizer, ids, stopped = self._format.tokenizer, self.sequence.ids[self._start :], self.sequence.stopped
        stop_token = spelling(tokenizer, ids.pop()) if ids[-1] in stop_ids else ""
        context = self._context()
        text = decode(tokenizer, context + ids, keep_special=True)[len(decode(tokenizer, context, keep_special=True)) :]
        self._turn = Sampled(self._before, self._prefill + text, stop_token)
        tools = self._given.conversation.tools
        message, cause = self._format.read(self._turn, tools if stopped else ())  # no half call may run
        self._messages.append(message)
        self._counts["turns"] += 1
        calls = [call["function"] for call in message.get("tool_calls", ())]
        self._is_calling = bool(
            calls or cause or (tools and not stopped and self._format.responses.opens_call(self._turn))
        )
        self._names = [call["name"].encode(errors="replace").decode()[:100] for call in calls] or [_UNNAMED]
        if (calls or cause) and self._counts["turns"] != self._tasks.max_turns:
            offered = [schema["function"]["name"] for schema in tools]
            return partial(self.session.answer, calls, offered) if calls else lambda: [mistake(cause)]
        if not stopped or calls or cause:
            self.ended = "max_turns" if stopped else "max_tokens"
        if self.session.task.is_dialogue:  # it also judges a last turn that was cut, or that episode would score 0
            return partial(self.session.step, "" if self._is_calling else message["content"])
        return lambda: None

    def bridge_to(self, answer: Answer) -> Observation | None:
        """The tokens to go on from, or None if the episode is over."""
        assert self.sequence is not None
        if isinstance(answer, list):
            self._counts.update(
                calls=len(answer), errors=sum(r.failed for r in answer), timeouts=sum(r.timed_out for r in answer)
            )
            self._exceptions += [result.exception for result in answer if result.exception]
            for index, result in enumerate(answer, len(self._messages)):
                if result.returned_list is not None:
                    self._returned_lists[index] = result.returned_list
            named = zip(self._names, answer, strict=True)
            replies = [{"role": "tool", "name": name, "content": result.text} for name, result in named]
        elif answer is None:
            self.ended = self.ended or "answer"
            return None
        else:
            self._rewards[len(self.sequence.ids) - 1] = answer.reward
            replies = [{"role": "user", "content": answer.reply}]
            is_last = self._counts["turns"] == self._tasks.max_turns
            self.ended = self.ended or ("done" if answer.done else "max_turns" if is_last else None)
        if self.ended:
            self._keep_unread(replies)
            return None
        try:
            self._admit("".join(reply["content"] for reply in replies))
        except UsageError as error:
            raise Fault(f"{replies[0].get('name', 'step')}: {error}") from error
        characters, bridge = self._fitted(replies)
        if len(bridge.ids) >= self.sequence.room:
            self.ended = "max_tokens"
            self._keep_unread(replies)
            return None
        self._messages += self._as_logged(replies, characters)
        self._before, self._start = bridge.text, len(self.sequence.ids) + len(bridge.ids)
        return bridge

    def _bridge(self, replies: list[Message]) -> Observation:
        given = self._given.conversation
        history = given.with_turns([*given, *self._messages[:-1]])
        return self._format.bridge(history, self._turn, replies, self.session.images)

    def _fitted(self, replies: list[Message]) -> tuple[int, Observation]:
        """Return how many characters of each reply leave the policy room to answer, and the tokens of those."""
        assert self.sequence is not None
        room = self.sequence.room
        most_tokens = room - max(1, int(_ANSWER_SHARE * room))
        whole = self._tasks.max_reply_chars
        uncut = self._bridge(_cut(replies, whole))
        if len(uncut.ids) <= most_tokens:
            return whole, uncut

        def tokens_with(characters: int) -> int:
            return len(self._bridge(_cut(replies, characters)).ids)

        longest = min(whole, max(len(reply["content"]) for reply in replies))
        characters = bisect_right(range(longest), most_tokens, key=tokens_with) - 1
        if characters <= 0 and len(uncut.ids) < room:  # a cut would keep nothing, and the reply does fit
            return whole, uncut
        characters = max(0, characters)
        return characters, self._bridge(_cut(replies, characters))

    def _as_logged(self, replies: list[Message], characters: int) -> list[Message]:
        kept = _cut(replies, characters)
        self._counts["cut_replies"] += sum(before != after for before, after in zip(replies, kept, strict=True))
        return marks.with_placeholders(kept)

    def _keep_unread(self, replies: list[Message]) -> None:
        """The episode ends before the policy reads these replies, so only the transcript shows them."""
        self._unread = self._as_logged(replies, self._tasks.max_reply_chars)

    def _admit(self, text: str) -> None:
        for mark in marks.marks_in(text):
            if self._format.processor is None:
                raise UsageError("it returned an image, which the policy cannot see.")
            self._format.processor.admit(self.session.images[mark])

    def add_final_reward(self, reward: float | None) -> None:
        if reward is not None and self.sequence is not None:
            last = len(self.sequence.ids) - 1
            self._rewards[last] = self._rewards.get(last, 0.0) + reward

    def sample(self) -> Sample:
        if self.sequence is None:  # it never began. A round's arrays have a token for every episode
            episode, text = Episode(ids=self.prompt.ids[-1:], logprobs=[0.0], chosen=[False]), ""
        else:
            episode = replace(self.sequence.episode(), truncated=self.ended == "max_tokens")
            text = "" if self._is_calling else self._last_text(episode)  # or its arguments would pass for an answer
        return Sample(prompt=self.prompt, episode=episode, text=text, turns=self.turns())

    def turns(self) -> Turns:
        assert self.ended is not None
        return Turns(
            messages=self._messages,
            tools=self._given.conversation.tools,
            ended=self.ended,
            last_start=self._start,
            last_reply="\n".join(reply["content"] for reply in self._unread),
            rewards=self._token_rewards(),
            seconds=self.session.seconds,
            fault=self.fault,
            exceptions=self._exceptions,
            **{name: self._counts[name] for name in ("calls", "errors", "timeouts", "cut_replies")},
        )

    def messages_for_rewards(self) -> list[Message]:
        """Return the messages as TRL passes them: where a tool returned a list, that list is the content."""
        return [
            message | {"content": self._returned_lists.get(index, message["content"])}
            for index, message in enumerate(self._messages)
        ]

    def _token_rewards(self) -> list[float] | None:
        if self.sequence is None or not self._rewards:
            return None
        return [self._rewards.get(at, 0.0) for at in range(len(self.sequence.ids))]

    def _last_text(self, episode: Episode) -> str:
        return self._prefill + decode_completion(self._format.tokenizer, self._context(), episode.ids[self._start :])

    @property
    def _prefill(self) -> str:
        return "" if self._start else self.prompt.prefill

    def _context(self) -> list[int]:
        """The last tokens before the latest turn."""
        assert self.sequence is not None
        return last_ids(self._format.tokenizer, self.sequence.ids[: self._start] or self.prompt.ids)


def _cut(replies: list[Message], characters: int) -> list[Message]:
    """Return the replies with at most so many characters each, and a note that says how many more there were."""
    shortened = []
    for reply in replies:
        text = reply["content"]
        kept = marks.sliced(text, slice(characters))
        if kept != text:
            text = f"{kept}\n[{len(text) - len(kept):,} more characters were cut]"
        shortened.append(reply | {"content": text})
    return shortened

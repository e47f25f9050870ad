"""The message tree of an agent's episode, which turns requests into tokens, and answered calls into sequences.

An agent sends its whole history with every call. A request is attached to the deepest answered call whose messages
and reply it starts with. It reuses that call's ids, and only the messages after them are tokenised. A request that
extends no call, as after a summary or in a sub-agent, starts a new root. A retry is a sibling.

Nothing here depends on the order in which calls arrived, except the record of that order for people to read.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from lit_rlhf.agents.calls import Call, Refusal
from lit_rlhf.chat.conversation import Conversation, marks_in, with_placeholders
from lit_rlhf.chat.responses import SampledTurn
from lit_rlhf.chat.template import opens_reasoning
from lit_rlhf.chat.turns import Observation, TurnFormat
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import decode, overflowing_start
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.types import Branch, Episode, Message, Prompt, TokenSequence


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the policy reads before a reply.

    Attributes:
        parent: The call whose context and reply this one starts with, or None for a root.
        added: The tokens that follow those of the parent.
        ids, images: The whole context.
        messages, tools: The same for people to read.
        prefill: The start of the reply, which is at the end of `ids` already.
        digest: It stands for the request's tools and messages, without a prefill. It is None on the token-level route.
        call_ids: The ids of the tool calls in the request.
    """

    parent: "Node | None"
    added: Observation
    ids: list[int]
    images: Placed
    messages: list[Message]
    tools: list[dict] = field(default_factory=list)
    prefill: str = ""
    digest: int | None = None
    call_ids: tuple[str, ...] = ()

    @property
    def opening_tokens(self) -> int:
        """The length of the first request on its path."""
        context = self
        while context.parent is not None:
            context = context.parent.context
        return len(context.ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """A call that has been answered.

    Attributes:
        settings: What the request asked for beside its context, such as its role and its stop strings.
        repeat: How many equal requests the episode had made before.
        turn: The reply's tokens.
        sampled: Their text, with any prefill.
        message: The same as a message. It ends before a stop string of the request.
        stop_string: That stop string, if one ended the reply.
    """

    context: Context
    seed: int
    role: str
    settings: str
    repeat: int
    turn: Episode
    sampled: SampledTurn
    message: Message
    stop_string: str = ""

    @property
    def length(self) -> int:
        return len(self.context.ids) + len(self.turn.ids)

    @property
    def call_ids(self) -> tuple[str, ...]:
        return self.context.call_ids + _call_ids([self.message])

    @property
    def place(self) -> tuple[int, int, int]:
        """A key that orders calls by their content. Shorter contexts come first, as they mostly do in time."""
        return len(self.context.ids), self.repeat, self.seed

    def path(self) -> list["Node"]:
        """Return the calls from its root down to itself."""
        path = [self]
        while path[-1].context.parent is not None:
            path.append(path[-1].context.parent)
        return path[::-1]


class MessageTree:
    """The answered calls of one episode. `attach` a request, and `add` it once it has been answered.

    Args:
        context_length: A request of this many tokens or more is refused.

    Attributes:
        nodes: The calls, in the order in which they were answered.
    """

    def __init__(self, turn_format: TurnFormat, context_length: int | None) -> None:
        self._format = turn_format
        self._context_length = context_length
        self.nodes: list[Node] = []
        self._by_digest: dict[int, list[Node]] = {}  # The digest covers a call's tools, messages and reply.

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        if node.context.digest is None:
            return
        echoes = [node.message]
        if node.stop_string:  # Some agents put the stop string back.
            text = node.sampled.text.partition(node.stop_string)[0]
            space = text[len(text.rstrip()) :]
            echoes.append(node.message | {"content": node.message["content"] + space + node.stop_string})
        for echo in echoes:
            self._by_digest.setdefault(_extended(node.context.digest, echo), []).append(node)

    # From a request to its tokens

    def attach(self, call: Call, settings: str) -> Context:
        """Return the context of a request, or raise a `Refusal`."""
        if call.prompt_ids is not None:
            context = self._attach_ids(call.prompt_ids, settings)
        else:
            try:
                context = self._attach_messages(call, settings)
            except UsageError as error:
                raise Refusal("invalid", f"The policy cannot read this request: {error}") from error
        if self._context_length and len(context.ids) >= self._context_length:
            raise self._too_long(f"{len(context.ids)} tokens")
        return context

    def _too_long(self, size: str) -> Refusal:
        return Refusal(
            "context_length",
            f"This model's maximum context length is {self._context_length} tokens. However, your messages resulted "
            f"in {size}. Please reduce the length of the messages.",
        )

    def _attach_ids(self, ids: list[int], settings: str) -> Context:
        matches = []
        for node in self.nodes:
            reply_start = len(node.context.ids)
            if ids[reply_start : node.length] == node.turn.ids and ids[:reply_start] == node.context.ids:
                matches.append(node)
        parent = min(matches, key=lambda node: (-node.length, node.settings != settings, node.place), default=None)
        added_ids = ids
        messages = []
        if parent is not None:
            added_ids = ids[parent.length :]
            messages = [*parent.context.messages, parent.message]
        text = decode(self._format.tokenizer, added_ids, keep_special=True)
        if added_ids:
            messages.append({"role": "tokens", "content": text})
        return _context_after(parent, Observation(text, added_ids), messages=messages)

    def _attach_messages(self, call: Call, settings: str) -> Context:
        given = call.conversation
        assert given is not None
        conversation = given.with_turns(_without_ids(given))
        digests = list(accumulate(conversation, _extended, initial=derive_seed(_as_json(conversation.tools))))
        prefill = ""
        if call.continues:
            cut_off = self._best_match(given, digests[-1], settings)
            if cut_off is not None and cut_off.turn.truncated:
                return _continuation_of(cut_off)
            prefill = conversation.pop()["content"]
            digests.pop()

        for depth in range(len(conversation), 0, -1):
            parent = self._best_match(given[:depth], digests[depth], settings)
            if parent is None:
                continue
            try:
                history = conversation.with_turns(conversation[: depth - 1])
                text = self._format.text_after(history, parent.sampled, parent.message, conversation[depth:])
            except UsageError:  # The template may still take the conversation as a whole.
                continue
            messages = [*parent.context.messages, parent.message, *conversation[depth:]]
            break
        else:
            parent = None
            text = self._format.opening_text(conversation)
            messages = list(conversation)

        if prefill and opens_reasoning(text):
            prefill = f"</think>\n\n{prefill}"
        added = self._tokenise(text + self._format.escape(prefill, "assistant"), call, parent)
        added = added._replace(text=with_placeholders(text))
        context = _context_after(parent, added, messages=messages)
        return replace(context, tools=given.tools, prefill=prefill, digest=digests[-1], call_ids=_call_ids(given))

    def _best_match(self, messages: Sequence[Message], digest: int, settings: str) -> Node | None:
        """Return the call whose messages and reply these are.

        Several calls may have equal messages and other tokens. The ids of tool calls tell those apart, and so does
        reasoning if the agent has kept it. Failing that, it is the first of equal requests, which was answered first.
        """
        if digest not in self._by_digest:
            return None
        reasoning = messages[-1].get("reasoning_content", "").strip()
        call_ids = _call_ids(messages)
        matches = [
            node for node in self._by_digest[digest] if reasoning in ("", node.message.get("reasoning_content", ""))
        ]

        def preference(node: Node) -> tuple:
            return node.call_ids != call_ids, node.settings != settings, node.repeat, node.place

        return min(matches, key=preference, default=None)

    def _tokenise(self, text: str, call: Call, parent: Node | None) -> Observation:
        limit = self._context_length
        if limit and overflowing_start(self._format.tokenizer, text.encode(errors="ignore").decode(), limit):
            raise self._too_long(f"more than {limit} tokens")
        for mark in marks_in(text):
            processor = self._format.processor
            require(processor, "it holds an image, and the policy reads only text.")
            assert processor is not None
            processor.admit(call.images[mark])
        return self._format.tokenise(text, call.images, after=parent.sampled if parent else None)

    # From answered calls to sequences

    def sequences(self) -> list[TokenSequence]:
        """Return token sequences that hold each reply once. A chain of calls is one sequence."""
        chains: list[list[Node]] = []
        open_chains: dict[Node, list[Node]] = {}  # Each is under its last call.
        for node in sorted(self.nodes, key=lambda node: node.place):  # A parent comes before its children.
            parent = node.context.parent
            if parent in open_chains and parent.role == node.role:
                chain = open_chains.pop(parent)
            else:
                chain = []
                chains.append(chain)
            chain.append(node)
            open_chains[node] = chain
        return [_sequence_of(chain) for chain in chains]

    def leaves(self) -> list[Node]:
        """Return the calls that no other extends, in an order that follows from their content."""
        parents = {node.context.parent for node in self.nodes}
        ends = [node for node in self.nodes if node not in parents]
        return sorted(ends, key=lambda leaf: [node.place for node in leaf.path()])


def branch_of(leaf: Node) -> Branch:
    """Return the whole conversation that ends with this call's reply."""
    messages = with_placeholders(_without_ids([*leaf.context.messages, leaf.message]))
    return Branch(role=leaf.role, messages=list(messages), tools=leaf.context.tools)


def _context_after(parent: Node | None, added: Observation, *, messages: list[Message]) -> Context:
    ids = added.ids
    images = added.images
    if parent is not None:
        ids = [*parent.context.ids, *parent.turn.ids, *added.ids]
        images = parent.context.images + moved(added.images, parent.length)
    return Context(parent=parent, added=added, ids=ids, images=images, messages=messages)


def _continuation_of(node: Node) -> Context:
    """Return the context in which a reply that was cut off goes on."""
    earlier = node.context
    context = _context_after(node, Observation(node.sampled.before, []), messages=earlier.messages)
    return replace(
        context, tools=earlier.tools, prefill=node.sampled.text, digest=earlier.digest, call_ids=earlier.call_ids
    )


def _sequence_of(chain: Sequence[Node]) -> TokenSequence:
    """Return the sequence that owns the replies of a chain. Earlier replies on its path are part of its prompt."""
    root, *later = chain[-1].path()
    opening = Prompt(ids=root.context.ids, images=root.context.images, text="", content="")
    whole = LiveSequence(opening, seed=0, group=0, room=0, is_single_turn=False)
    whole.add_turn(root.turn)
    for node in later:
        whole.add_observation(node.context.added.ids, node.context.added.images)
        whole.add_turn(node.turn)

    first = chain[0].context
    start = len(first.ids) - len(opening.ids)
    tokens = whole.episode
    episode = Episode(
        ids=tokens.ids[start:],
        logprobs=tokens.logprobs and tokens.logprobs[start:],
        chosen=tokens.action_mask[start:],
        images=moved([image for image in tokens.images if image.start >= start], -start),
        experts=tokens.experts,
    )
    return TokenSequence(prompt_ids=first.ids, prompt_images=first.images, episode=episode, role=chain[0].role)


def _extended(digest: int, message: Message) -> int:
    """Return the digest of a history with one more message.

    It leaves out what clients change when they send a reply back: its reasoning, its name, the white space around its
    text, and how the arguments of its calls are written.
    """
    if message["role"] != "assistant":
        return derive_seed(digest, _as_json([message["role"], message.get("name"), message["content"]]))
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return derive_seed(digest, _as_json([message["content"].strip(), calls]))


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _call_ids(messages: Iterable[Message]) -> tuple[str, ...]:
    return tuple(call.get("id", "") for message in messages for call in message.get("tool_calls", ()))


def _without_ids(messages: Sequence[Message]) -> Conversation:
    """Return the messages without the ids of tool calls, which an agent may make up anew in every run.

    Results are put in the order of their calls, and each gets its tool's name.
    """
    plain = Conversation()
    calls: list[dict] = []
    places: list[int] = []  # For each result of the latest calls, the index of the call that it answers.
    for message in messages:
        turn = {key: value for key, value in message.items() if key != "tool_call_id"}
        if turn["role"] != "tool":
            calls = turn.get("tool_calls", [])
            places = []
            if calls:
                turn["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
            plain.append(turn)
            continue
        place = len(places)
        for index, call in enumerate(calls):
            if call.get("id") and call["id"] == message.get("tool_call_id") and index not in places:
                place = index
                break
        if place < len(calls):
            turn["name"] = calls[place]["function"]["name"]
        later_results = sum(other > place for other in places)
        plain.insert(len(plain) - later_results, turn)
        places.append(place)
    return plain

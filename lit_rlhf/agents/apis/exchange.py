"""What the APIs share: the `Exchange` that each implements, and the readers of fields, content, tools and calls.

A request's options are checked strictly, so that none is dropped unnoticed. Its messages may have unknown fields,
because clients send back whatever their own message classes hold.
"""

import base64
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from lit_rlhf.agents.calls import Call, Refusal, Reply
from lit_rlhf.chat.conversation import Conversation, mark_of, marks_in, unmarked
from lit_rlhf.chat.messages import as_json
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage
from lit_rlhf.types import Message

T = TypeVar("T")
Json = dict[str, Any]

CREATED = 0  # Every response has this time, because an agent may show a whole response to the policy.
# The run's own settings decide how tokens are drawn, so these options of OpenAI and vLLM have no effect.
SAMPLING_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# These options are about billing, caching, routing and records. They do not change what the model is asked.
SERVICE_OPTIONS = (
    *("metadata", "client_metadata", "user", "safety_identifier", "service_tier", "priority", "cache_salt"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
UNCONSTRAINED = "The policy samples freely, so its output cannot be constrained. Ask for that in the prompt."

_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def refuse(message: str) -> NoReturn:
    """Refuse a request that is malformed, or that cannot be honoured."""
    raise Refusal("invalid", message)


def decoded(text: str, subject: str) -> object:
    """Return the value of JSON text. Image marks and halves of surrogate pairs in it become replacement characters."""
    try:
        value = json.loads(unmarked(text))
        if "\\u" not in text:
            return value
        unescaped = unmarked(json.dumps(value, ensure_ascii=False))
        return json.loads(unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except (ValueError, RecursionError) as error:
        refuse(f"{subject} cannot be read as JSON: {error}.")


class Fields:
    """Reads one JSON object of a request. A null counts as absent, and each error names the field by its path."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            refuse(f"`{path or 'the body'}` must be an object, not {value!r:.60}.")
        self.path = path
        self.given: Json = {key: item for key, item in value.items() if item is not None}
        self._read: set[str] = set()

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}".lstrip(".")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a field of this type. Without a default, the field is required."""
        self._read.add(key)
        value = self.given.get(key, default)
        if value is None:
            refuse(f"`{self.path_of(key)}` is missing.")
        if type(value) is not kind:
            refuse(f"`{self.path_of(key)}` must be {_TYPE_NAMES[kind]}, not {value!r:.60}.")
        return value

    def child(self, key: str) -> "Fields":
        """Return the object in a field. An absent one is empty."""
        return Fields(self.get(key, dict, {}), self.path_of(key))

    def children(self, key: str) -> list["Fields"]:
        """Return the objects in a list. An absent list is empty."""
        return [Fields(item, f"{self.path_of(key)}[{index}]") for index, item in enumerate(self.get(key, list, []))]

    def parts(self, key: str) -> list["Fields"]:
        """Return a field that is text or a list of parts, as a list of parts."""
        if isinstance(self.given.get(key), str):
            return [Fields({"type": "text", "text": self.get(key, str)}, self.path_of(key))]
        return self.children(key)

    def limit(self, *keys: str) -> int | None:
        """Return the least of these limits on the reply's tokens, or None if none is given."""
        limits = {key: self.get(key, int) for key in keys if key in self.given}
        for key, limit in limits.items():
            if limit < 1:
                refuse(f"`{self.path_of(key)}` must be at least 1, not {limit}.")
        return min(limits.values(), default=None)

    def stop_strings(self, key: str) -> tuple[str, ...]:
        """Return a field that is one string or a list of strings. An empty string stops nothing."""
        self._read.add(key)
        strings = self.given.get(key, [])
        if not isinstance(strings, list):
            strings = [strings]
        if not all(isinstance(text, str) for text in strings):
            refuse(f"`{self.path_of(key)}` must be a string or a list of strings.")
        return tuple(filter(None, strings))

    def allow_only(self, key: str, values: Sequence[object], reason: str) -> None:
        """Refuse a field unless it is absent or has one of these values."""
        self._read.add(key)
        if key in self.given and self.given[key] not in values:
            refuse(f"`{self.path_of(key)}` cannot be {self.given[key]!r:.60}. {reason}")

    def refuse_the_rest(self, *, without_effect: Iterable[str] = ()) -> None:
        """Refuse every field that has not been read, unless it is known to have no effect, or is empty."""
        known = self._read.union(without_effect)
        for key, value in self.given.items():
            if key not in known and value not in ([], {}):
                refuse(f"`{self.path_of(key):.80}` is not supported while the model is being trained.")


@dataclass
class EpisodeMemory:
    """What the server remembers between the requests of one episode.

    Attributes:
        images: The image of each mark.
        marks: The mark of each image, by the hash of its base64 text. A history's images are thus decoded once.
        histories: For each stored response of the Responses API, its input items followed by its output items.
        items: The output items of the Responses API, by id.
    """

    images: dict[str, LazyImage] = field(default_factory=dict)
    marks: dict[bytes, str] = field(default_factory=dict)
    histories: dict[str, list[Json]] = field(default_factory=dict)
    items: dict[str, Json] = field(default_factory=dict)


class Exchange(ABC):
    """One request and its response, in one API. A request that cannot be honoured raises a `Refusal` when it is read.

    Attributes:
        call: What the request asks for.
        is_streamed: Whether the response is to be sent as events.
    """

    def __init__(self, request: Fields, memory: EpisodeMemory) -> None:
        self._request = request
        self._memory = memory
        self.is_streamed = request.get("stream", bool, False)
        self.call = self._read_call()

    @abstractmethod
    def _read_call(self) -> Call: ...

    @abstractmethod
    def response(self, reply: Reply) -> Json:
        """Return the body of the whole response."""

    @abstractmethod
    def events(self, response: Json) -> Iterator[str]:
        """Yield the server-sent events from which a client rebuilds this response."""

    def _text_of(self, parts: Iterable[Fields], separator: str = "\n") -> str:
        """Return the parts of a message as one text. Each image is a mark, and `separator` stands between two texts."""
        pieces = []
        follows_text = False
        for part in parts:
            kind = part.get("type", str)
            if kind not in _TEXT_PARTS:
                pieces.append(self._mark_of(part))
                follows_text = False
            elif part.get("text", str):
                if follows_text:
                    pieces.append(separator)
                pieces.append(part.get("text", str))
                follows_text = True
        return "".join(pieces)

    def _mark_of(self, part: Fields) -> str:
        """Return the mark of the image in a part."""
        encoded = _base64_of(part)
        digest = hashlib.sha256(encoded.encode()).digest()
        if digest not in self._memory.marks:
            try:
                image = LazyImage.of(base64.b64decode(encoded + "=="))
            except UsageError as error:
                refuse(f"In `{part.path}`, {error}")
            except ValueError:
                refuse(f"The image in `{part.path}` is not valid base64.")
            self._memory.marks[digest] = mark_of(image)
            self._memory.images[mark_of(image)] = image
        return self._memory.marks[digest]

    def _chat_call(self, turns: list[Message], tools: list[Json], *, continues: bool = False, **options: Any) -> Call:
        """Return the call of a conversation. Each result of a tool gets the tool's name, which some templates write."""
        if not turns:
            refuse("The request has no messages.")
        if continues and turns[-1] != assistant_turn(turns[-1]["content"], "", []):
            refuse("To be continued, the last message must be the assistant's, and must hold only text.")
        tool_names = {}
        images = {}
        for turn in turns:
            for tool_call in turn.get("tool_calls", ()):
                tool_names[tool_call["id"]] = tool_call["function"]["name"]
            if turn.get("tool_call_id") in tool_names:
                turn["name"] = tool_names[turn["tool_call_id"]]
            for mark in marks_in(turn["content"]):
                images[mark] = self._memory.images[mark]
        model = self._request.get("model", str, "")
        conversation = Conversation(turns, tools)
        return Call(model=model, conversation=conversation, images=images, continues=continues, **options)


def _base64_of(part: Fields) -> str:
    """Return the data of an image part. No URL is ever fetched, and no file is read."""
    kind = part.get("type", str)
    if kind not in ("image", "image_url", "input_image"):
        refuse(f"`{part.path}` has the type {kind!r:.60}. The policy reads only text and images.")
    source = part.child("source")
    if source.get("type", str, "") == "base64":
        return source.get("data", str)
    if isinstance(part.given.get("image_url"), dict):
        url = part.child("image_url").get("url", str)
    else:
        url = part.get("image_url", str, "") or source.get("url", str, "")
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        refuse(f"The image in `{part.path}` must be in the request, as base64 or a data URL. No URL or file is read.")
    return data


def assistant_turn(content: str, reasoning: str, tool_calls: list[Json]) -> Message:
    """Return an assistant's turn as a `Conversation` holds it."""
    turn: Message = {"role": "assistant", "content": content}
    if reasoning:
        turn["reasoning_content"] = reasoning
    if tool_calls:
        turn["tool_calls"] = tool_calls
    return turn


def read_tool(function: Fields, parameters_key: str = "parameters") -> Json:
    """Return a tool's schema as chat templates take it."""
    function.allow_only("defer_loading", [False], "The policy is shown all of its tools.")
    schema = {
        "name": function.get("name", str),
        "description": function.get("description", str, ""),
        "parameters": function.get(parameters_key, dict, {"type": "object", "properties": {}}),
    }
    for key in ("input_examples", "output_schema", "return"):
        if key in function.given:
            schema[key] = function.given[key]
    return {"type": "function", "function": schema}


def require_function(tool: Fields, kind: str = "function") -> None:
    """Refuse a tool that the provider would run, or whose input is not JSON."""
    tool.allow_only("type", [kind], "Only functions that the agent runs itself can be tools.")


def read_tool_call(call_id: str, function: Fields, arguments_key: str = "arguments") -> Json:
    """Return a tool call as a `Conversation` holds it. Its arguments may be an object, or JSON text."""
    path = function.path_of(arguments_key)
    arguments = function.given.get(arguments_key, {})
    if isinstance(arguments, str):
        arguments = decoded(arguments.strip() or "{}", f"`{path}`")
    if not isinstance(arguments, dict):
        refuse(f"`{path}` must be a JSON object, not {arguments!r:.60}.")
    return {"id": call_id, "type": "function", "function": {"name": function.get("name", str), "arguments": arguments}}


def arguments_text(arguments: Json) -> str:
    """Return a call's arguments as JSON text. Half of a surrogate pair stays an escape, so that clients can send it."""
    return as_json(arguments).encode(errors="backslashreplace").decode()


def data_event(data: Json) -> str:
    """Return a server-sent event that has no name."""
    return f"data: {json.dumps(data)}\n\n"


def named_event(name: str, /, **data: object) -> str:
    """Return a server-sent event whose data repeats its name as `type`."""
    return f"event: {name}\n" + data_event({"type": name, **data})

"""A reward from a language model behind an OpenAI-compatible server."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

import PIL.Image

from lit_rlhf.core.errors import UsageError, extra, require, require_choice, require_count, require_number
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.rewards.calling import Unusable
from lit_rlhf.rewards.judge_client import JudgeClient
from lit_rlhf.rewards.judge_prompt import Scale, Unreadable, Verdict, messages_for, read_verdicts, scale_of
from lit_rlhf.rewards.messages import Content
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.types import Message

_NO_FIELDS = {"extra_headers", "extra_query", "api_key", "timeout", "stream", "model", "messages"}
_REMEMBERED = 10_000  # requests


class JudgeReward(Reward):
    """The score that a language model gives by your rubric. It needs the extra `judge`.

    Args:
        model: The judge's name on the server.
        rubric: What to judge.
        scale: The lowest score and the highest. The judge is told them, and a score outside them counts as a failure.
            By default they are those that the rubric states, as in "Score from 1 to 5", or else 0 and 1.
        base_url: Of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1. By default, the `openai` client's.
        mode: `score` shows the judge one completion at a time. `rank` shows it a whole group, in a shuffled order,
            to score against each other.
        columns: Columns of the data that the judge sees too. By default, any `ground_truth`.
        api_key_env: The environment variable that holds the key. By default, OPENAI_API_KEY is sent to OpenAI, or
            to the server in OPENAI_BASE_URL, and no key to any other `base_url`.
        request_options: Fields of each request, over a `temperature` of 0 and a `response_format` of JSON. Null
            leaves one out. Those two are dropped by themselves if the server refuses them.
        max_concurrency: Most requests in flight from each rank.
        retries: Further tries of a request that met a rate limit, a server's error, a timeout or a lost connection.
        timeout: Seconds allowed for one try.
        name: It is logged as `reward/<name>`.
        weight: Multiplies its score in the total. At 0 it is only logged.
        on_error: When the tries run out, or the answer cannot be read: `skip` gives no score, `raise` stops the run.
        required: A completion that the judge did not score gets no total, whatever other rewards gave it.
    """

    def __init__(
        self,
        model: str,
        *,
        rubric: str,
        scale: tuple[float, float] | None = None,
        base_url: str | None = None,
        mode: Literal["score", "rank"] = "score",
        columns: list[str] | None = None,
        api_key_env: str | None = None,
        request_options: dict[str, Any] | None = None,
        max_concurrency: int = 16,
        retries: int = 5,
        timeout: float = 120.0,
        name: str = "JudgeReward",
        weight: float = 1.0,
        on_error: Literal["raise", "skip"] = "skip",
        required: bool = True,
    ) -> None:
        require(isinstance(rubric, str) and rubric.strip(), "`rubric` must say, as text, what the judge is to score.")
        scale = scale or scale_of(rubric)
        require(
            len(scale) == 2 and all(isinstance(each, int | float) for each in scale) and scale[0] < scale[1],
            f"`scale` takes the lowest score and the highest, such as [1, 5], not {scale!r}.",
        )
        require_choice("mode", mode, ("score", "rank"))
        require(not isinstance(columns, str), "`columns` takes a list of names.")
        require_count("max_concurrency", max_concurrency)
        require_count("retries", retries, minimum=0)
        require_number("timeout", timeout, positive=True)
        is_name = api_key_env is None or re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env)
        require(is_name, "`api_key_env` takes the upper-case name of an environment variable, not the key.")
        if base_url is not None:
            address = urlsplit(base_url)
            require(address.scheme in ("http", "https"), "`base_url` must start with http:// or https://.")
            require(
                "@" not in address.netloc and not address.query,
                "`base_url` is saved with the run, so it takes no password or query. Put the key in `api_key_env`.",
            )
        extra("openai", "judge")
        fields = dict(request_options or {})
        fields |= fields.pop("extra_body", None) or {}  # the client's way to say the same
        for field in fields.keys() & _NO_FIELDS:
            raise UsageError(f"`request_options` are fields of a request's body, and cannot set `{field}`.")
        client = JudgeClient(model, base_url, api_key_env, fields, max_concurrency, retries, timeout)
        judge = _Judge(client, rubric, scale, ranks=mode == "rank", columns=columns)
        super().__init__(judge, name, weight, on_error=on_error, required=required)


class _Judge:
    def __init__(
        self, client: JudgeClient, rubric: str, scale: Scale, *, ranks: bool, columns: list[str] | None
    ) -> None:
        self._scale = scale
        self.named_columns = columns or []
        self._client, self._rubric, self.needs_groups, self._columns = client, rubric, ranks, columns
        self._known: dict[bytes, list[Verdict]] = {}  # by the digest of a request, the oldest first

    def setup(self, device: object) -> None:
        self._client.key()

    async def __call__(
        self,
        completions: Sequence[Content],
        log_metric: Callable[[str, float], None],
        log_extra: Callable[[str, Sequence[object]], None],
        prompts: Sequence[Content] | None = None,
        sample_groups: Sequence[int] | None = None,
        sample_seeds: Sequence[int] | None = None,
        image_data_urls: Sequence[Sequence[str]] | None = None,
        logged_as: str = "JudgeReward",
        **columns: Sequence[object],
    ) -> list[float | Exception]:
        for name in self._columns or ():
            if name not in columns:
                raise Unusable(f"The judge's `columns` names {name!r}, which is not among {', '.join(columns)}.")
        names = columns.keys() & {"ground_truth"} if self._columns is None else self._columns
        shown = ({"prompt": prompts} if prompts else {}) | {
            f"reference_{name}" if name in ("prompt", "completion") else name: columns[name] for name in names
        }
        cases = [{name: values[row] for name, values in shown.items()} for row in range(len(completions))]

        images = image_data_urls or [_as_urls(cell) for cell in columns.get("images") or [None] * len(completions)]
        requests: dict[bytes, tuple[list[Message], int]] = {}
        places: dict[int, tuple[bytes, int]] = {}  # each completion's request, and its place among those shown there
        for rows in self._shown_together(cases, sample_groups, sample_seeds):
            distinct = {repr(completions[row]): completions[row] for row in rows}
            # A group shares the prompt's images. Each of its episodes may have got more from its tools.
            urls = list(dict.fromkeys(url for row in rows for url in images[row]))
            messages = messages_for(self._rubric, self._scale, cases[rows[0]], list(distinct.values()), urls)
            digest = hashlib.sha256(repr(messages).encode()).digest()
            requests[digest] = messages, len(distinct)
            places |= {row: (digest, list(distinct).index(repr(completions[row]))) for row in rows}

        verdicts, tokens = await self._verdicts(requests)
        found = [verdicts[digest][place] for _, (digest, place) in sorted(places.items())]
        log_extra(f"{logged_as}/reason", [each.reason if isinstance(each, Verdict) else None for each in found])
        for each in found:  # metrics are means over the completions
            log_metric(f"reward/{logged_as}/unreadable", isinstance(each, Unreadable))
            for name, count in tokens.items():
                log_metric(f"reward/{logged_as}/{name}", count / len(found))
        return [each.score if isinstance(each, Verdict) else each for each in found]

    def _shown_together(
        self, cases: list[dict[str, object]], groups: Sequence[int] | None, seeds: Sequence[int] | None
    ) -> list[list[int]]:
        """Judges favour some places, so no sample keeps one. Outside a run, a group is the rows of one prompt."""
        if not self.needs_groups:
            return [[row] for row in range(len(cases))]
        together = defaultdict(list)
        for row in sorted(range(len(cases)), key=lambda row: derive_seed(seeds[row] if seeds else row, "judge")):
            together[groups and groups[row], repr(cases[row])].append(row)
        return list(together.values())

    async def _verdicts(
        self, requests: dict[bytes, tuple[list[Message], int]]
    ) -> tuple[dict[bytes, Sequence[Verdict | Exception]], dict[str, int]]:
        """Also what the new requests cost. Only answers that could be read are remembered."""
        found: dict[bytes, Sequence[Verdict | Exception]] = {d: self._known[d] for d in requests if d in self._known}
        new = [digest for digest in requests if digest not in found]
        replies = await self._client.ask([requests[digest][0] for digest in new]) if new else []
        for digest, reply in zip(new, replies, strict=True):
            count = requests[digest][1]
            try:
                if reply.error:
                    raise ConnectionError(reply.error)
                found[digest] = self._known[digest] = read_verdicts(reply.text, count, self._scale)
            except (ConnectionError, Unreadable) as error:
                found[digest] = [error] * count
        self._known = dict(list(self._known.items())[-_REMEMBERED:])
        read, written = (sum(reply.tokens[side] for reply in replies) for side in (0, 1))
        return found, {"requests": len(new), "prompt_tokens": read, "completion_tokens": written}


def _as_urls(cell: object) -> list[str]:
    """Return the images that a caller outside a run has passed for one completion."""
    images = cell if isinstance(cell, list | tuple) else [cell]
    return [LazyImage.of(image).upright_data_url() for image in images if isinstance(image, PIL.Image.Image)]

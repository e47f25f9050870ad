"""A prompt and its reply in a sequence classifier's own tokens, within its length limit."""

import bisect
import re
from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from lit_rlhf.chat.conversation import Conversation, as_text, reply_of
from lit_rlhf.chat.dialogues import parse_messages
from lit_rlhf.chat.escaping import as_written, encode_escaped
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import opening_ids
from lit_rlhf.rewards.messages import Content, content_of, prompt_text

Encoding = dict[str, list[int]]


def check_template(template: str) -> None:
    require(
        template in ("auto", "chat", "pair") or (isinstance(template, str) and "{response}" in template),
        f"`template` is {template!r}; choose auto, chat, pair, or a text with {{response}} and perhaps {{prompt}}.",
    )


class ClassifierInput:
    """Renders and tokenises. Too long an input loses the start of its prompt, and only then the end of its reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, max_length: int | None) -> None:
        if template == "auto":
            template = "chat" if tokenizer.chat_template else "pair"
        require(
            template != "chat" or tokenizer.chat_template,
            "`template` is chat, but the reward model's tokenizer has no chat template. Use pair or a text template.",
        )
        self.tokenizer, self.template, self.max_length = tokenizer, template, max_length
        self._chat = ChatTemplate(tokenizer)  # type: ignore[arg-type]
        self._opening = opening_ids(tokenizer)
        bare = len(self._encode("", "")["input_ids"])
        require(
            max_length is None or max_length > bare,
            f"`max_length` is {max_length}, but the reward model's template alone takes {bare} tokens.",
        )

    def __call__(self, prompt: Content, reply: Content) -> Encoding:
        encoding = self._encode(prompt, reply)
        if self._fits(encoding):
            return encoding
        # Text is cut, not ids, so that the template and the special tokens stay whole.
        if not self.reads_whole(reply):
            said = prompt_text(reply)
            return self._least_cut(len(said), lambda cut: self._encode("", said[: len(said) - cut]))
        if self.template != "chat" or isinstance(prompt, str):
            text = prompt_text(prompt)
            return self._least_cut(len(text), lambda cut: self._encode(text[cut:], reply))
        system = [turn for turn in prompt[:1] if turn["role"] == "system"]
        starts = [index for index, turn in enumerate(prompt) if turn["role"] == "user"]
        for start in starts:  # whole exchanges go first, because templates insist that roles alternate
            if self._fits(
                encoding := self._encode(Conversation.of(prompt).with_turns([*system, *prompt[start:]]), reply)
            ):
                return encoding
        return self(content_of(prompt[starts[-1]]) if starts else "", reply)

    def reads_whole(self, reply: Content) -> bool:
        """Return whether the reply fits, if need be without any of its prompt."""
        return self._fits(self._encode("", reply))

    @property
    def reads_prompt(self) -> bool:
        return self.template in ("chat", "pair") or "{prompt}" in self.template

    def shows_tools(self, prompt: Conversation) -> bool:
        return self.template == "chat" and "tools" not in self._chat.losses(prompt.with_turns(prompt[:1]))

    def _fits(self, encoding: Encoding) -> bool:
        return self.max_length is None or len(encoding["input_ids"]) <= self.max_length

    def _least_cut(self, most: int, encode: Callable[[int], Encoding]) -> Encoding:
        return encode(bisect.bisect_left(range(most), True, key=lambda cut: self._fits(encode(cut))))

    def _encode(self, prompt: Content, reply: Content) -> Encoding:
        if self.template == "chat":
            asked = Conversation.of(prompt)
            turns = parse_messages(asked) + (reply_of(reply) if isinstance(reply, str) else list(reply))
            if any(len(turn) > 2 for turn in turns) and not self._renders_all(asked.with_turns(turns)):
                turns = [{"role": turn["role"].replace("tool", "user"), "content": as_text(turn)} for turn in turns]
            return self._tokenize_escaped(self._chat.render(asked.with_turns(turns)), add_special_tokens=False)
        reply = prompt_text(reply)
        if self.template == "pair":
            return self._tokenize(prompt_text(prompt), reply, split_special_tokens=True)
        escape = self._chat.escaper.text
        # A prompt that is a plain string may be templated already, and keeps its tokens.
        question = prompt if isinstance(prompt, str) else escape(prompt_text(prompt), "user")
        fields = {"{prompt}": question, "{response}": escape(reply, "assistant")}
        text = re.sub(r"\{prompt\}|\{response\}", lambda match: fields[match[0]], self.template)
        encoding = self._tokenize_escaped(text, add_special_tokens=True)
        if self._opening and encoding["input_ids"][: 2 * len(self._opening)] == 2 * self._opening:
            return {key: values[len(self._opening) :] for key, values in encoding.items()}  # the template has a BOS too
        return encoding

    def _renders_all(self, turns: Conversation) -> bool:
        """If not, calls and reasoning reach the model as text, which is how a policy's completion has them."""
        try:
            text = self._chat.render(turns)
            lost = set(self._chat.losses(turns.with_turns(turns[:-1]), turns[-1])) & {"tool_calls", "tool turns"}
        except UsageError:
            return False
        return not lost and turns[-1].get("reasoning_content", "").strip() in as_written(text)

    def _tokenize_escaped(self, text: str, *, add_special_tokens: bool) -> Encoding:
        if text == as_written(text):
            return self._tokenize(text, add_special_tokens=add_special_tokens)
        frame = self._tokenize("", add_special_tokens=add_special_tokens)  # what the tokenizer puts around a text
        opening = len(self._opening) if add_special_tokens else 0
        inner = encode_escaped(self.tokenizer, text)  # type: ignore[arg-type]
        ids = frame["input_ids"][:opening] + inner + frame["input_ids"][opening:]
        return {key: ids if key == "input_ids" else [0] * len(ids) for key in frame}

    def _tokenize(self, *texts: str, **options: bool) -> Encoding:
        # As a batch of one, because a single call takes an empty second text for none.
        batch = self.tokenizer(*([text] for text in texts), verbose=False, **options)
        return {key: list(batch[key][0]) for key in ("input_ids", "token_type_ids") if key in batch}

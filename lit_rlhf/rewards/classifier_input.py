"""Turns a prompt and its reply into a sequence classifier's own tokens, within its length limit."""

import bisect
import re
from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from lit_rlhf.chat.conversation import Conversation, as_text, reply_of
from lit_rlhf.chat.dialogues import parse_messages
from lit_rlhf.chat.escaping import as_written, encode_escaped
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import opening_ids
from lit_rlhf.rewards.calling import Content, content_of, prompt_text
from lit_rlhf.types import Message

Encoding = dict[str, list[int]]  # It has `input_ids`, and `token_type_ids` if the tokenizer makes them.


class ClassifierInput:
    """Renders and tokenises. An input that is too long loses the start of its prompt, and then the end of its reply.

    Args:
        tokenizer: The classifier's tokenizer.
        template: `chat`, `pair`, a text with `{response}` and perhaps `{prompt}`, or `auto` for chat or else pair.
        max_length: The most tokens in an input, or None for no limit.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, max_length: int | None) -> None:
        if template == "auto":
            template = "chat" if tokenizer.chat_template else "pair"
        require(
            template != "chat" or tokenizer.chat_template,
            "`template` is chat, but the reward model's tokenizer has no chat template. Use pair or a text template.",
        )
        self.tokenizer = tokenizer
        self.template = template
        self.max_length = max_length
        self._chat = ChatTemplate(tokenizer)  # type: ignore[arg-type]
        self._bos_ids = opening_ids(tokenizer)
        template_tokens = len(self._encode("", "")["input_ids"])
        require(
            max_length is None or max_length > template_tokens,
            f"`max_length` is {max_length}, but the reward model's template alone takes {template_tokens} tokens.",
        )

    def __call__(self, prompt: Content, reply: Content) -> Encoding:
        """Encode a prompt and its reply. Text is cut, not ids, so that the template and special tokens stay intact."""
        encoding = self._encode(prompt, reply)
        if self._fits(encoding):
            return encoding
        if not self.reply_fits(reply):
            reply_text = prompt_text(reply)
            length = len(reply_text)
            return self._cut_to_fit(length, lambda cut: self._encode("", reply_text[: length - cut]))
        if self.template == "chat" and not isinstance(prompt, str):
            return self._drop_oldest_exchanges(prompt, reply)
        text = prompt_text(prompt)
        return self._cut_to_fit(len(text), lambda cut: self._encode(text[cut:], reply))

    def reply_fits(self, reply: Content) -> bool:
        """Return whether the reply fits, if need be without any of its prompt."""
        return self._fits(self._encode("", reply))

    @property
    def reads_prompt(self) -> bool:
        """Whether the template shows the prompt to the classifier."""
        return self.template in ("chat", "pair") or "{prompt}" in self.template

    def shows_tools(self, prompt: Conversation) -> bool:
        """Return whether the template shows the prompt's tool schemas to the classifier."""
        return self.template == "chat" and "tools" not in self._chat.losses(prompt.with_turns(prompt[:1]))

    def _fits(self, encoding: Encoding) -> bool:
        return self.max_length is None or len(encoding["input_ids"]) <= self.max_length

    def _cut_to_fit(self, max_cut: int, encode: Callable[[int], Encoding]) -> Encoding:
        """Return `encode(cut)` for the smallest number of characters to cut that makes it fit."""
        smallest_cut = bisect.bisect_left(range(max_cut), True, key=lambda cut: self._fits(encode(cut)))
        return encode(smallest_cut)

    def _drop_oldest_exchanges(self, prompt: Sequence[Message], reply: Content) -> Encoding:
        """Shorten a dialogue by entire exchanges, because chat templates insist that roles alternate.

        If even the last exchange is too long, only the user's last turn is kept, and is cut as text.
        """
        system_turns = [turn for turn in prompt[:1] if turn["role"] == "system"]
        user_indices = [index for index, turn in enumerate(prompt) if turn["role"] == "user"]
        for start in user_indices:
            shortened = Conversation.of(prompt).with_turns([*system_turns, *prompt[start:]])
            encoding = self._encode(shortened, reply)
            if self._fits(encoding):
                return encoding
        if not user_indices:
            return self("", reply)
        return self(content_of(prompt[user_indices[-1]]), reply)

    def _encode(self, prompt: Content, reply: Content) -> Encoding:
        """Encode a prompt and its reply, however long they are."""
        if self.template == "chat":
            return self._encode_chat(prompt, reply)
        if self.template == "pair":
            return self._tokenize(prompt_text(prompt), prompt_text(reply), split_special_tokens=True)
        return self._encode_text_template(prompt, reply)

    def _encode_chat(self, prompt: Content, reply: Content) -> Encoding:
        conversation = Conversation.of(prompt)
        turns = parse_messages(conversation)
        if isinstance(reply, str):
            reply = reply_of(reply)
        turns = [*turns, *reply]
        has_extra_fields = any(len(turn) > 2 for turn in turns)  # A plain turn has only a role and a content.
        if has_extra_fields and not self._renders_calls_and_reasoning(conversation.with_turns(turns)):
            # Calls and reasoning then reach the model as text, which is how a policy's completion has them.
            turns = [{"role": turn["role"].replace("tool", "user"), "content": as_text(turn)} for turn in turns]
        text = self._chat.render(conversation.with_turns(turns))
        return self._tokenize_escaped(text, add_special_tokens=False)

    def _renders_calls_and_reasoning(self, conversation: Conversation) -> bool:
        """Return whether the chat template shows the tool calls, the tool turns and the last turn's reasoning."""
        try:
            text = self._chat.render(conversation)
            lost = self._chat.losses(conversation.with_turns(conversation[:-1]), conversation[-1])
        except UsageError:
            return False
        if "tool_calls" in lost or "tool turns" in lost:
            return False
        reasoning = conversation[-1].get("reasoning_content", "").strip()
        return reasoning in as_written(text)

    def _encode_text_template(self, prompt: Content, reply: Content) -> Encoding:
        escape = self._chat.escaper.text
        if not isinstance(prompt, str):  # A plain string may be templated already, so it keeps its special tokens.
            prompt = escape(prompt_text(prompt), "user")
        fields = {"{prompt}": prompt, "{response}": escape(prompt_text(reply), "assistant")}
        text = re.sub(r"\{prompt\}|\{response\}", lambda match: fields[match[0]], self.template)
        encoding = self._tokenize_escaped(text, add_special_tokens=True)

        bos_length = len(self._bos_ids)
        has_bos_twice = bos_length > 0 and encoding["input_ids"][: 2 * bos_length] == 2 * self._bos_ids
        if has_bos_twice:  # The template has one, and the tokenizer added another.
            return {key: values[bos_length:] for key, values in encoding.items()}
        return encoding

    def _tokenize_escaped(self, text: str, *, add_special_tokens: bool) -> Encoding:
        """Tokenise a text in which some special tokens may be escaped. Those become ordinary text."""
        if text == as_written(text):
            return self._tokenize(text, add_special_tokens=add_special_tokens)
        # An empty text shows what the tokenizer puts around any text.
        frame = self._tokenize("", add_special_tokens=add_special_tokens)
        bos_length = len(self._bos_ids) if add_special_tokens else 0
        text_ids = encode_escaped(self.tokenizer, text)  # type: ignore[arg-type]
        ids = frame["input_ids"][:bos_length] + text_ids + frame["input_ids"][bos_length:]
        encoding = {key: [0] * len(ids) for key in frame}
        encoding["input_ids"] = ids
        return encoding

    def _tokenize(self, *texts: str, **options: bool) -> Encoding:
        """Tokenise one text, or a pair."""
        # This is a batch of one, because a single call takes an empty second text for none.
        batches_of_one = [[text] for text in texts]
        batch = self.tokenizer(*batches_of_one, verbose=False, **options)
        return {key: list(batch[key][0]) for key in ("input_ids", "token_type_ids") if key in batch}


def check_template(template: str) -> None:
    """Refuse a value that the `template` option does not take."""
    is_text_template = isinstance(template, str) and "{response}" in template
    require(
        template in ("auto", "chat", "pair") or is_text_template,
        f"`template` is {template!r}; choose auto, chat, pair, or a text with {{response}} and perhaps {{prompt}}.",
    )

from typing import Any

import pytest
from jsonargparse import ArgumentParser

from lit_rlhf._patches.verbatim import VerbatimParser


class Settings:
    def __init__(self, text: str | None = None, label: int | str = 0, bare=None, more: dict[str, Any] | None = None):
        self.values = {"text": text, "label": label, "bare": bare, "more": more}


def make(kind):
    parser = kind(exit_on_error=False)
    parser.add_class_arguments(Settings, "settings", fail_untyped=False)
    return parser


VALUES = {"text": "### Human:", "label": "007", "bare": "Q: a", "more": {"key": "no"}}


def test_text_survives_parsing_printing_and_instantiating():
    parser = make(VerbatimParser)
    printed = parser.dump(parser.parse_object({"settings": VALUES}))
    assert parser.instantiate(parser.parse_string(printed)).settings.values == VALUES


@pytest.mark.parametrize("key", ["text", "label", "bare"])
def test_jsonargparse_alone_still_changes_it(key):
    assert make(ArgumentParser).parse_object({"settings": VALUES}).settings[key] != VALUES[key]


def test_the_command_line_still_reads_numbers_but_no_comments():
    settings = make(VerbatimParser).parse_args(["--settings.label=7", "--settings.text=### Human:"]).settings
    assert (settings.label, settings.text) == (7, "### Human:")

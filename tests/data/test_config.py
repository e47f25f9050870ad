"""A data module's options survive the command line and a printed config."""

import json

import pytest
from jsonargparse import ArgumentParser

from lit_rlhf import ExperienceDataModule, Source
from tests.reading.common import turns, write

TRICKY = ["007", "a: b", "{x}", "null", "[1]", "true", "# no comment"]
SQUARES = {"class_path": "tests.reading.common.Squares", "init_args": {"size": 5}}


def round_trip(capsys, *arguments):
    """Return the data module of these arguments, and that of the config which they print."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(ExperienceDataModule, "data", sub_configs=True)  # as LightningCLI does
    with pytest.raises(SystemExit):
        parser.parse_args([*arguments, "--print_config"])
    configs = parser.parse_args(list(arguments)), parser.parse_string(capsys.readouterr().out)
    return [parser.instantiate(config).data for config in configs]


def config(**settings):
    return "--config", json.dumps({"data": settings})


@pytest.mark.parametrize(
    "prompts",
    [
        "data/*.jsonl",
        "openai/gsm8k",
        TRICKY,
        [{"prompt": text, "answer": text} for text in TRICKY],
        ["a", turns("007")],
    ],
)
def test_paths_and_rows_survive_a_printed_config(capsys, prompts):
    assert [data.prompts for data in round_trip(capsys, *config(prompts=prompts))] == [prompts] * 2


def test_sources_and_datasets_survive_a_printed_config(capsys):
    mixture = [{"path": "a/b", "config": "2019", "weight": 0.7}, {"path": "c.tsv", "prompt_column": 0, "weight": 0.3}]
    single = {"path": "a/b", "split": "test", "template": "### Human: {prompt}"}
    for data in round_trip(capsys, *config(prompts=mixture, val_prompts=single, test_prompts=SQUARES)):
        assert data.prompts == [Source(**source) for source in mixture]
        assert data.val_prompts == Source(**single)
        assert len(data.test_prompts) == 5


@pytest.mark.parametrize("template", ["{prompt}", "Q: {prompt}", "### Human: {prompt}\n### Assistant:"])
def test_wording_on_the_command_line_or_in_a_config_stays_as_typed(capsys, template):
    settings = {"template": template, "system_prompt": "# Rule: be brief", "prefill": "007", "prompt_column": 0}
    typed = [f"--data.{name}={value}" for name, value in settings.items()]
    for data in round_trip(capsys, *typed) + round_trip(capsys, *config(**settings)):
        assert settings.items() <= data.format_settings().items()


@pytest.mark.parametrize(("name", "content"), [("a.json", '["a"]'), ("a.jsonl", '{"prompt": "a"}'), ("a.txt", "a")])
def test_a_data_file_is_not_taken_for_a_config_file(capsys, tmp_path, name, content):
    path = str(write(tmp_path / name, content))
    for data in round_trip(capsys, f"--data.prompts={path}", *config(val_prompts=path, test_prompts={"path": path})):
        assert data.prompts == data.val_prompts == data.test_prompts.path == path

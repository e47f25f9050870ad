"""`lit-rlhf inspect` writes one page with a run's curves, findings and samples. `page.js` draws it from JSON."""

import base64
import hashlib
import json
import math
import os
import shlex
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from lit_rlhf.callbacks.round_log import LENGTH_CORRELATION
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.text import printable, with_visible_controls
from lit_rlhf.history.branches import Branch, Run, parse_rounds
from lit_rlhf.history.findings import Finding, findings_of
from lit_rlhf.history.page_samples import RoundKey, ShownSamples, as_page_json

MAX_PAGE_BYTES = 20_000_000
_BYTES_FOR_THE_REST = 200_000  # This is for the page's own text and script.
_MOST_POINTS = 500  # A longer curve is drawn from the means of several rounds.
_MOST_CHARACTERS_OF_A_CHANGE = 300
_NO_SIGN = "The curves show no sign of a hacked reward or a collapse. Read some samples all the same."
_SIGNS_ONLY = (
    "A healthy run can also trade one reward for another, or learn to write more. The samples tell which it is."
)
_TITLES = {
    "kl/reference": "KL to the reference (nats per completion)",
    "completion/length": "Length (tokens)",
    "policy/entropy": "Entropy (nats per token)",
    LENGTH_CORRELATION: "Correlation of score and length",
    "completion/truncated": "Share that ran out of tokens",
    "completion/tied": "Share of zero-variance groups",
    "ended/fault": "Share with an environment error",
    "loss/divergence": "Divergence from the teacher",
    "optimizer/grad_norm": "Gradient norm",
}


def inspect_run(run: str | os.PathLike, output: str | None = None, rounds: str | None = None) -> None:
    """Write a page with a run's curves and samples, and name the round at which it may have gone wrong.

    Args:
        run: The run's `default_root_dir`. The run may still be going on.
        output: The page to write.
        rounds: Show only the samples of these rounds, such as "40-60".
    """
    logs = Run(run)
    target = logs.path / "inspect.html" if logs.path.is_dir() else logs.path.with_suffix(".html")
    if output:
        target = storage.as_path(output)
    with storage.writing(target):
        storage.require_writable(target.parent)

    findings = findings_of(logs)
    overview = _overview(logs, findings)
    keys = {(log.fit.id, number) for branch in logs.branches for number, log in branch.logs_by_round.items()}
    wanted = keys
    if rounds is not None:
        numbers = set(parse_rounds(str(rounds), sorted({number for _, number in keys})))
        wanted = {key for key in keys if key[1] in numbers}
    examples = [_key(branch, number) for branch, each in findings for number in (each.before, each.after, each.round)]
    samples = ShownSamples(logs.logs, MAX_PAGE_BYTES - _BYTES_FOR_THE_REST - len(as_page_json(overview).encode()))
    samples.fill(wanted, first=examples)
    overview["leftOut"] = _describe_omissions(logs, keys, wanted, samples)

    with storage.writing(target):
        target.write_bytes(_render(logs.name, overview, samples).encode())
    lines = [logs.notice(), *(_line_of(logs, *each) for each in findings), overview["verdict"], overview["leftOut"]]
    for line in filter(None, lines):
        print(printable(line))
    print(f"Wrote {target}")


def _key(branch: Branch, number: int) -> RoundKey:
    return branch.logs_by_round[number].fit.id, number


def _line_of(run: Run, branch: Branch, finding: Finding) -> str:
    if len(run.branches) > 1:
        return f"Branch {branch.number}: {finding.text}"
    return finding.text


def _overview(run: Run, findings: list[tuple[Branch, Finding]]) -> dict[str, Any]:
    """Return all that the page shows, except for the samples."""
    titles = _titles(run)
    return {
        "run": with_visible_controls(run.name),
        "quotedRun": with_visible_controls(shlex.quote(run.name)),
        "notice": with_visible_controls(run.notice()),
        "algorithm": run.branch().legs[-1].log.fit.metadata.algorithm,
        "verdict": _SIGNS_ONLY if findings else _NO_SIGN,
        "latestBranch": run.branch().number,
        "charts": [{"name": name, "title": with_visible_controls(title)} for name, title in titles.items()],
        "branches": [_describe_branch(branch, titles) | {"text": run.describe(branch)} for branch in run.branches],
        "findings": [
            finding._asdict() | {"branch": branch.number, "text": with_visible_controls(finding.text)}
            for branch, finding in findings
        ],
    }


def _titles(run: Run) -> dict[str, str]:
    """Return the title of each metric's chart. A metric that was never logged has none."""
    weights: dict[str, dict[str, None]] = {}
    for log in sorted(run.logs.values(), key=lambda log: log.fit.started):
        for name, weight in log.fit.reward_weights.items():
            weights.setdefault(name, {})[f"{weight:g}"] = None
    titles = {"reward/mean": "Total reward"}
    for name, own in weights.items():
        titles[f"reward/{name}"] = f"Reward {name} (weight {', then '.join(own)})"
    logged: set[str] = set()
    for branch in run.branches:
        for metrics in branch.metrics_by_round.values():
            logged.update(name for name, value in metrics.items() if math.isfinite(value))
    return {name: title for name, title in (titles | _TITLES).items() if name in logged}


def _describe_branch(branch: Branch, titles: Mapping[str, str]) -> dict[str, Any]:
    legs = []
    for log, stop in branch.legs:
        numbers = [number for number in log.first_steps if number <= stop.rounds]
        if numbers:
            legs.append({"fit": log.fit.id, "first": min(numbers), "last": max(numbers)})
    restarts = []
    for number, changes in branch.restarts():
        shortened = [with_visible_controls(change[:_MOST_CHARACTERS_OF_A_CHANGE]) for change in changes]
        restarts.append({"round": number, "changes": shortened})
    metrics = branch.metrics_by_round
    return {
        "number": branch.number,
        "legs": legs,
        "restarts": restarts,
        "curves": {name: _points(metrics, name) for name in titles},
        "validation": {name: _points(metrics, f"val/{name}") for name in titles},
    }


def _points(metrics: Mapping[int, Mapping[str, float]], name: str) -> list[tuple[int, float]]:
    """Return a curve as pairs of a round and a value. If it has too many, each pair is the mean of some neighbours."""
    pairs = [(number, values[name]) for number, values in metrics.items() if math.isfinite(values.get(name, math.nan))]
    if len(pairs) > _MOST_POINTS:
        pairs = [tuple(block.mean(0)) for block in np.array_split(np.array(pairs), _MOST_POINTS)]
    return [(round(number), float(f"{value:.4g}")) for number, value in pairs]


def _describe_omissions(run: Run, keys: set[RoundKey], wanted: set[RoundKey], samples: ShownSamples) -> str:
    """Return the sentences that say what the page leaves out. They are empty if it shows everything."""
    sentences = []
    if len(samples.rounds) < len(keys) or not samples.are_rounds_whole:
        sentences.append(
            f"The page has {samples.count:,} samples, in whole groups from {len(samples.rounds):,} of the "
            f"{len(keys):,} rounds, and leaves out the others."
        )
    if not wanted <= samples.rounds.keys() or not samples.are_rounds_whole:
        sentences.append(
            f"Its limit is {MAX_PAGE_BYTES // 10**6} MB. It prefers groups with errors, and the same prompts in every "
            "round. To see more of some rounds, give --rounds, as in --rounds 40-45."
        )
    if min(number for _, number in keys) > 1:
        sentences.append(f"The run's rounds before round {min(number for _, number in keys)} are not logged here.")
    longest = max(len(branch.metrics_by_round) for branch in run.branches)
    if longest > _MOST_POINTS:
        sentences.append("Each point of a curve is the mean of several rounds.")
    return " ".join(sentences)


def _render(name: str, overview: dict[str, Any], samples: ShownSamples) -> str:
    """Return the page. Its policy lets no script run but ours, and lets the page load nothing."""
    script = files(__package__).joinpath("page.js").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(
        files(__package__).joinpath("page.html").read_text("utf-8")
    )
    return template.render(
        name=with_visible_controls(name),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        overview=as_page_json(overview),
        rounds=samples.as_json(),
        images=json.dumps(samples.images),
    )

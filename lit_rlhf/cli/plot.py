"""`lit-rlhf plot` draws the curves of runs from their CSV logs."""

import csv
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.rewards.scorer import NAMES_OF_THE_TOTAL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAIN_CURVES = (
    "reward/mean",
    "kl/reference",
    "policy/entropy",
    "completion/length",
    "completion/tied",
    "loss/value",
    "loss/divergence",
    "loss/mean",
    "reward/accuracy",
    "optimizer/grad_norm",
)
_PANELS_PER_ROW = 3
_IN_EVERY_ROUND = "completion/length"  # A log has this metric if, and only if, its run sampled rounds.

# The rows of a log. Each holds "step" and the metrics that were logged at that step.
Rows = list[dict[str, float]]


def plot(runs: list[str], output: str = "curves.png", metrics: list[str] | None = None) -> None:
    """Draw the main curves of one or more runs from their CSV logs, with dots for validation."""
    histories: dict[str, Rows] = {}
    for run in runs:
        histories |= read_run(run)
    names = _choose_metrics(histories, metrics)
    figure = _draw(histories, names)
    try:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot write {output}: {error}") from error
    print(f"Drew {', '.join(names)} to {output}")


def _choose_metrics(histories: dict[str, Rows], requested: list[str] | None) -> list[str]:
    """Return the metrics to draw: those that were requested, or else the main ones that any run has logged."""
    logged: set[str] = set()
    for rows in histories.values():
        for row in rows:
            logged.update(row)
    logged -= {"step", "epoch"}
    total, *others = _MAIN_CURVES
    defaults = dict.fromkeys([total, *_each_reward(logged), *others])
    names = requested or [name for name in defaults if name in logged]
    if not names:
        names = [total]  # It is reported as missing below.
    missing = [name for name in names if name not in logged]
    require(not missing, f"No run logged {', '.join(missing)}. Give `--metrics` from: {', '.join(sorted(logged))}.")
    return names


def _each_reward(logged: set[str]) -> list[str]:
    """Return the metric of each reward, if the runs sampled with several. A rising total can hide that one falls."""
    names = sorted(name for name in logged if re.fullmatch("reward/[^/]+", name))
    names = [name for name in names if name.removeprefix("reward/") not in NAMES_OF_THE_TOTAL]
    if _IN_EVERY_ROUND in logged and len(names) > 1:
        return names
    return []


def _draw(histories: dict[str, Rows], names: list[str]) -> "Figure":
    """Return a figure with a panel for each metric, and a colour for each run."""
    from matplotlib.figure import Figure

    num_columns = min(len(names), _PANELS_PER_ROW)
    num_rows = math.ceil(len(names) / _PANELS_PER_ROW)
    figure = Figure(figsize=(4.2 * num_columns, 3 * num_rows + 0.25 * len(histories)), layout="constrained")
    has_rounds = all(any(_IN_EVERY_ROUND in row and "epoch" in row for row in rows) for rows in histories.values())
    counter, axis_label = ("epoch", "round") if has_rounds else ("step", "optimizer step")
    lines = {}
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(num_rows, num_columns, panel, title=_as_plain_text(name), xlabel=axis_label)
        axes.grid(alpha=0.3)
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        for index, (label, rows) in enumerate(histories.items()):
            places, values = _curve(rows, name, counter)
            style = ".-" if len(places) < 3 else "-"
            lines[label] = axes.plot(places, values, style, color=f"C{index}")[0]
            axes.plot(*_curve(rows, f"val/{name}", counter), "o", color=f"C{index}", markerfacecolor="white")
    figure.legend(lines.values(), map(_as_plain_text, lines), loc="outside lower center")
    return figure


def _as_plain_text(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads text between two $ as a formula.


def _curve(rows: Rows, name: str, counter: str) -> tuple[list[float], list[float]]:
    """Return the numbers of the steps or epochs at which a metric was logged, and its values."""
    rows = [row for row in rows if name in row and counter in row]
    places = [row[counter] + 1 for row in rows]  # Lightning logs their indices, which start at 0.
    values = [row[name] for row in rows]
    return places, values


def read_run(run: str) -> dict[str, Rows]:
    """Return the rows of each run in a folder, by its label. A resumed run's versions are joined into one."""
    histories: dict[Path, Rows] = {}  # The key is the version's folder in which a run began.
    latest_in_folder: dict[Path, Rows] = {}  # The key is a folder that holds versions.
    for path in _find_logs(run):
        version_folder = path.parent
        rows = _read_rows(path)
        first = _first_training_row(rows)
        if not first:  # It is a log of `validate` or `test`.
            continue
        earlier = latest_in_folder.get(version_folder.parent)
        if earlier and _resumes(first, earlier):
            earlier[:] = [row for row in earlier if row["step"] < first["step"]]
            earlier += rows
        else:
            histories[version_folder] = rows
            latest_in_folder[version_folder.parent] = rows
    require(histories, f"{run} has logged no training step yet.")
    if len(histories) == 1:
        return {run: next(iter(histories.values()))}
    return {str(folder): rows for folder, rows in histories.items()}


def _resumes(first_row: dict[str, float], earlier: Rows) -> bool:
    """Return whether a log with this first training row resumes the `earlier` one: it does if it starts later.

    The first round of a new run does not count, however many steps it has before its first row.
    """
    is_first_round = first_row.get("epoch") == 0 and _IN_EVERY_ROUND in first_row
    return first_row["step"] > _first_training_row(earlier)["step"] and not is_first_round


def _find_logs(run: str) -> list[Path]:
    """Return the CSV logs at or below a path, in the order of their versions."""
    root = Path(run)
    require(root.exists(), f"There is no run at {run}.")
    if root.is_file():
        return [root]
    paths = sorted(root.rglob("metrics.csv"), key=_natural_order)
    require(paths, f"{run} holds no metrics.csv. `plot` reads the logs of `CSVLogger`, which is the command's default.")
    return paths


def _natural_order(path: Path) -> list[str]:
    """Return a sort key under which version_2 comes before version_10."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(12), part) for part in path.parts]


def _first_training_row(rows: Rows) -> dict[str, float]:
    """Return the first row that holds a training metric, or an empty dict if there is none."""
    for row in rows:
        if any("/" in name and not name.startswith(("val/", "test/")) for name in row):
            return row
    return {}


def _read_rows(path: Path) -> Rows:
    rows = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, skipinitialspace=True)
            require(not reader.fieldnames or "step" in reader.fieldnames, "it has no `step` column")
            for cells in reader:
                rows.append({name.strip(): float(cell) for name, cell in cells.items() if name and cell})
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {path} as a log that `CSVLogger` wrote: {error}.") from error
    return [row for row in rows if "step" in row]

"""Draws runs' curves from their CSV logs."""

import csv
import math
import re
from pathlib import Path

from lit_rlhf.core.errors import UsageError, require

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

Rows = list[dict[str, float]]


def plot(runs: list[str], output: str = "curves.png", metrics: list[str] | None = None) -> None:
    """Draw the main curves of one or more runs from their CSV logs, with dots for validation."""
    from matplotlib.figure import Figure

    histories = {label: rows for run in runs for label, rows in read_run(run).items()}
    logged = {name for rows in histories.values() for row in rows for name in row} - {"step", "epoch"}
    names = metrics or [name for name in _MAIN_CURVES if name in logged]
    missing = [name for name in names or _MAIN_CURVES[:1] if name not in logged]
    require(not missing, f"No run logged {', '.join(missing)}. Give `--metrics` from: {', '.join(sorted(logged))}.")

    across, down = min(len(names), _PANELS_PER_ROW), math.ceil(len(names) / _PANELS_PER_ROW)
    figure = Figure(figsize=(4.2 * across, 3 * down + 0.25 * len(histories)), layout="constrained")
    lines = {}
    for place, name in enumerate(names):
        axes = figure.add_subplot(down, across, place + 1, title=name, xlabel="optimizer step")
        axes.grid(alpha=0.3)
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        for index, (label, rows) in enumerate(histories.items()):
            steps, values = _curve(rows, name)
            (lines[label],) = axes.plot(steps, values, ".-" if len(steps) < 3 else "-", color=f"C{index}")
            axes.plot(*_curve(rows, f"val/{name}"), "o", color=f"C{index}", markerfacecolor="white")
    figure.legend(lines.values(), [label.replace("$", r"\$") for label in lines], loc="outside lower center")
    try:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot write {output}: {error}") from error
    print(f"Drew {', '.join(names)} to {output}")


def _curve(rows: Rows, name: str) -> tuple[list[float], list[float]]:
    rows = [row for row in rows if name in row]
    return [row["step"] + 1 for row in rows], [row[name] for row in rows]  # Lightning logs the step's index


def read_run(run: str) -> dict[str, Rows]:
    """By label, each run in a folder. A version that starts later than the one before it is that one, resumed."""
    root = Path(run)
    require(root.exists(), f"There is no run at {run}.")
    paths = [root] if root.is_file() else sorted(root.rglob("metrics.csv"), key=_in_order)
    require(paths, f"{run} holds no metrics.csv. `plot` reads the logs of `CSVLogger`, which is the command's default.")
    histories: dict[Path, Rows] = {}  # by the folder in which each began
    latest: dict[Path, Rows] = {}  # by the folder that holds the versions
    for path in paths:
        rows = _read_rows(path)
        first, earlier = _first_of_training(rows), latest.get(path.parent.parent, [])
        if not first:  # of `validate` or `test`
            continue
        is_first_round = first.get("epoch") == 0 and "completion/length" in first  # however many steps it has
        if earlier and first["step"] > _first_of_training(earlier)["step"] and not is_first_round:
            earlier[:] = [row for row in earlier if row["step"] < first["step"]] + rows
        else:
            histories[path.parent] = latest[path.parent.parent] = rows
    require(histories, f"{run} has logged no training step yet.")
    return {run if len(histories) == 1 else str(folder): rows for folder, rows in histories.items()}


def _in_order(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda number: number[0].zfill(12), part) for part in path.parts]


def _first_of_training(rows: Rows) -> dict[str, float]:
    def trains(name: str) -> bool:
        return "/" in name and not name.startswith(("val/", "test/"))

    return next((row for row in rows if any(map(trains, row))), {})


def _read_rows(path: Path) -> Rows:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, skipinitialspace=True)
            require(not reader.fieldnames or "step" in reader.fieldnames, "it has no `step` column")
            rows = [{name.strip(): float(cell) for name, cell in row.items() if name and cell} for row in reader]
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {path} as a log that `CSVLogger` wrote: {error}.") from error
    return [row for row in rows if "step" in row]

"""Runs the command in this process, and reads what it logged."""

import csv

from lit_rlhf.cli import main

FIT = ("fit", "--config", "run.yaml")


def run(*arguments):
    """Run the command, and return the message that it ended with, if any."""
    try:
        main(list(arguments))
    except SystemExit as end:
        return end.code or None


def logged(version, name):
    with open(f"run/lightning_logs/version_{version}/metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def export(checkpoint, folder):
    assert run("export", str(checkpoint), str(folder)) is None

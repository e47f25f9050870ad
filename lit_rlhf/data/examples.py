"""The documented import path of `ExampleReader`, which reads supervised data, and of what it returns."""

from lit_rlhf.reading.examples import Demonstration, ExampleReader, Labelled, Pair

__all__ = ["Demonstration", "ExampleReader", "Labelled", "Pair"]

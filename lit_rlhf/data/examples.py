"""The public path of the reader of supervised data."""

from lit_rlhf.reading.examples import Demonstration, ExampleReader, Labelled, Pair

__all__ = ["Demonstration", "ExampleReader", "Labelled", "Pair"]

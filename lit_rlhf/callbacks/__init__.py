"""Callbacks. The modules install the ones that they need; one of the same class in the Trainer takes its place."""

from lit_rlhf.callbacks.before_after import BeforeAfter
from lit_rlhf.callbacks.export import ExportCallback
from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.rollout import RolloutCallback

__all__ = ["BeforeAfter", "ExportCallback", "RolloutCallback", "SampleObserver"]

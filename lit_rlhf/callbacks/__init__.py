"""Callbacks. The modules install the ones that they need; one of the same class in the Trainer takes its place."""

from lit_rlhf.callbacks.before_after import BeforeAfter
from lit_rlhf.callbacks.export import ExportCallback
from lit_rlhf.callbacks.health import HealthCheck
from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.rollout import RolloutCallback
from lit_rlhf.callbacks.sample_logger import SampleLogger
from lit_rlhf.callbacks.show_samples import ShowSamples

__all__ = [
    "BeforeAfter",
    "ExportCallback",
    "HealthCheck",
    "RolloutCallback",
    "SampleLogger",
    "SampleObserver",
    "ShowSamples",
]

"""Callbacks to add or replace. One in the Trainer takes the place of a module's default of the same class."""

from lit_rlhf.callbacks.before_after import BeforeAfter
from lit_rlhf.callbacks.export import ExportCallback
from lit_rlhf.callbacks.health import HealthCheck
from lit_rlhf.callbacks.progress import RunProgress, SamplingProgress
from lit_rlhf.callbacks.rollout import RolloutCallback
from lit_rlhf.callbacks.round_log import RoundLog
from lit_rlhf.callbacks.sample_logger import SampleLogger
from lit_rlhf.callbacks.show_samples import ShowSamples
from lit_rlhf.modules.sampling import SampleObserver

__all__ = [
    "BeforeAfter",
    "ExportCallback",
    "HealthCheck",
    "RolloutCallback",
    "RoundLog",
    "RunProgress",
    "SampleLogger",
    "SampleObserver",
    "SamplingProgress",
    "ShowSamples",
]

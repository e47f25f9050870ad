"""Slow imports and builds, done once in the process that all ranks are forked from. It must start no thread."""

import gc

import deepspeed.runtime.zero.muon.muon_optimizer
import peft  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from deepspeed.ops.op_builder import CPUAdamBuilder

import tests.processes.jobs  # noqa: F401
from lit_rlhf.strategies.cpu_deepspeed import expose_ninja

expose_ninja()
dict(deepspeed.ops.__compatible_ops__)
CPUAdamBuilder().load(verbose=False)
gc.freeze()

"""Slow imports and builds, done once in the process that all ranks are forked from. It must start no thread."""

import contextlib
import functools
import gc
import importlib

MODULES = [
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "lit_rlhf.callbacks",
    "lit_rlhf.cli",
    "peft",
    "pytest",
    "tests.processes.jobs",
    "tests.processes.launch",
    "transformers.models.llama.modeling_llama",
]
# What the libraries import in the middle of a run. Other versions of them may lack some.
LAZY_MODULES = [
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
    "torch.distributed._tensor",
    "torch.distributed.checkpoint.state_dict",
    "transformers.optimization",
]


def load():
    for name in MODULES:
        importlib.import_module(name)
    for name in LAZY_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)

    import cpuinfo
    from deepspeed.ops import __compatible_ops__
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from lit_rlhf._patches.deepspeed import expose_ninja
    from lit_rlhf.kernels import build
    from tests import shortcuts

    shortcuts.take()
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # each CPU Adam asks, and the answer takes a second
    cpuinfo.get_cpu_info()
    expose_ninja()
    dict(__compatible_ops__)
    CPUAdamBuilder().load(verbose=False)
    build.library()
    get_checkpoint_conversion_mapping("llama")  # the first call compiles the patterns of every model family


gc.disable()
load()
gc.freeze()  # a collection in a rank would otherwise visit, and so copy, every page
gc.enable()

import pytest
import torch

from tests.algorithms.offline.common import assert_same_weights
from tests.runs import fit, make_module, sgd


@pytest.mark.lengthy
@pytest.mark.parametrize("compiled", ["module", "model"])
def test_torch_compile_gives_the_same_run(compiled):
    graphs, modules = [], [make_module(optimizer=sgd) for _ in range(2)]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    fit(modules[0], max_epochs=3)
    if compiled == "model":
        modules[1].networks.source.compile(backend=backend)
    fit(torch.compile(modules[1], backend=backend) if compiled == "module" else modules[1], max_epochs=3)
    assert graphs and modules[1].policy.fast and modules[1].sampler.loop is None
    assert_same_weights(*modules, atol=1e-5)

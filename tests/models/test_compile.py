"""`torch.compile` keeps the fast path, and changes no result."""

import pytest
import torch

from tests.algorithms.offline.common import assert_same_weights
from tests.runs import fit, make_module, sgd


@pytest.mark.lengthy
@pytest.mark.parametrize("what_is_compiled", ["module", "model"])
def test_torch_compile_gives_the_same_run(what_is_compiled):
    plain = make_module(optimizer=sgd)
    compiled = make_module(optimizer=sgd)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    fit(plain, max_epochs=3)
    if what_is_compiled == "model":
        compiled.networks.source.compile(backend=backend)
        fit(compiled, max_epochs=3)
    else:
        fit(torch.compile(compiled, backend=backend), max_epochs=3)
    assert graphs
    assert compiled.policy.fast
    assert compiled.sampler.loop is None
    assert_same_weights(plain, compiled, atol=1e-5)

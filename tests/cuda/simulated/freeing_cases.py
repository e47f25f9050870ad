"""With autocast and CUDA graphs too, sampling frees its memory without the garbage collector."""

import pytest

from tests.cuda.simulated import cuda
from tests.cuda.simulated.cases import without_triton  # noqa: F401 (it is a fixture)
from tests.generation.test_freeing import left_after_sampling, run_of

cuda.install()


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("kind", ["lora", "hybrid", "experts", "multimodal"])
def test_the_cache_and_the_samplers_weights_are_freed_before_scoring(kind, request):
    found = left_after_sampling(*run_of(kind, request), **cuda.on_device("bf16-mixed"))
    assert found == ({"cache", "weights"}, set())

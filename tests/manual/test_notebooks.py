"""Each notebook runs in an empty namespace and folder, with tiny values in its `parameters` cell."""

import os

import nbformat
import pytest
import transformers
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.manual.pages import ROOT
from tests.tiny import save_model

TINY = {
    "1_quickstart": "POLICY, JUDGE, ROUNDS = 'policy', 'judge', 2",
    "2_your_own_reward": "ROUNDS = 4",
    "3_sft_reward_model_ppo": "DEMONSTRATIONS, PAIRS, ROUNDS = 32, 32, 2",
    "4_an_agent": "GAMES, ROUNDS = 32, 2",
}


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, whose imports take longer than their tiny runs."""
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")  # nbclient awaits it
    manager.start_kernel(env=environment | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_plots(path, tmp_path, kernel):
    save_model(tmp_path / "policy")
    kind = transformers.AutoModelForSequenceClassification
    save_model(tmp_path / "judge", kind=kind, id2label={0: "NEGATIVE", 1: "POSITIVE"}, pad_token_id=0)
    notebook = nbformat.read(path, as_version=4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += "\n" + TINY[path.stem]
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f'%reset -f\n%cd -q "{tmp_path}"'))
    client = NotebookClient(notebook, km=kernel, timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)

"""Each notebook runs in a kernel of its own, with the values of its `parameters` cell replaced by tiny ones."""

import nbformat
import pytest
import transformers
from nbclient import NotebookClient

from tests.manual.pages import ROOT
from tests.tiny import save_model

TINY = {
    "1_quickstart": "POLICY, JUDGE, ROUNDS = 'policy', 'judge', 2",
    "2_your_own_reward": "ROUNDS = 4",
    "3_sft_reward_model_ppo": "DEMONSTRATIONS, PAIRS, ROUNDS = 32, 32, 2",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    save_model(tmp_path / "policy")
    kind = transformers.AutoModelForSequenceClassification
    save_model(tmp_path / "judge", kind=kind, id2label={0: "NEGATIVE", 1: "POSITIVE"}, pad_token_id=0)
    notebook = nbformat.read(path, as_version=4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += "\n" + TINY[path.stem]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)

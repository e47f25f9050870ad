"""Pushes an export to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints.model_folder import CARD, SECOND_CARD, exported_files, is_model_file
from lit_rlhf.checkpoints.storage import downloaded
from lit_rlhf.core.errors import UsageError


def open_repository(repo_id: str) -> str:
    """Its address. A new one is private. This shows at once whether the token may write there."""
    with _asking(f"Cannot push to {repo_id}"):
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=True, exist_ok=True).repo_id  # any token passes, if it exists
        api.preupload_lfs_files(repo_id, [CommitOperationAdd(CARD, b"\n")])  # asks to write, and sends no small file
        return repo_id


def push(folder: Path, repo_id: str) -> None:
    """One commit, with the export's own files alone. An earlier model's files leave, and stay in the history."""
    with _asking(f"The export in {folder} is whole, but it was not pushed to {repo_id}"), downloaded(folder) as local:
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=True, exist_ok=True).repo_id
        files = {CARD if name == SECOND_CARD else name: local / name for name in exported_files(local)}
        stale = [name for name in api.list_repo_files(repo_id) if is_model_file(name) and name not in files]
        changes: list = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*each) for each in files.items())]
        commit = api.create_commit(repo_id, changes, commit_message="Upload a model trained with lit_rlhf")
    rank_zero_info(f"Pushed the model to {commit.commit_url}")


@contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's, its HTTP library's or the server's
        raise UsageError(f"{failure}: {' '.join(str(error).split())[:400]}") from error

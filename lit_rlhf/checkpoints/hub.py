"""Pushes an export to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints.model_folder import CARD, SECOND_CARD, exported_files, is_model_file
from lit_rlhf.checkpoints.storage import downloaded
from lit_rlhf.core.errors import UsageError

_MAX_REASON_LENGTH = 400


def open_repository(repo_id: str) -> str:
    """Check that the token may write to a repository, and return its full id. A new one is created as private."""
    with _reporting_errors(f"Cannot push to {repo_id}"):
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=True, exist_ok=True).repo_id
        # If the repository exists, any token gets this far. The next call needs the right to write, and it uploads
        # nothing because the file is small.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd(CARD, b"\n")])
        return repo_id


def push(folder: Path, repo_id: str) -> None:
    """Upload the export's own files in one commit. An earlier model's files are deleted, and stay in the history."""
    failure = f"The export in {folder} is whole, but it was not pushed to {repo_id}"
    with _reporting_errors(failure), downloaded(folder) as local:
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=True, exist_ok=True).repo_id
        uploads = {}
        for name in exported_files(local):
            name_on_hub = CARD if name == SECOND_CARD else name
            uploads[name_on_hub] = local / name
        stale = [name for name in api.list_repo_files(repo_id) if is_model_file(name) and name not in uploads]
        operations: list = [CommitOperationDelete(name) for name in stale]
        operations += [CommitOperationAdd(name, path) for name, path in uploads.items()]
        commit = api.create_commit(repo_id, operations, commit_message="Upload a model trained with lit_rlhf")
    rank_zero_info(f"Pushed the model to {commit.commit_url}")


@contextmanager
def _reporting_errors(failure: str) -> Iterator[None]:
    """Turn any error of the client, of its HTTP library or of the server into one line that begins with `failure`."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"{failure}: {reason[:_MAX_REASON_LENGTH]}") from error

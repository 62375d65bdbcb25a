"""Pushes an exported folder to the Hugging Face Hub, or to whatever HF_ENDPOINT names."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from elasticrl.errors import RunError, UserError, import_extra

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class Repository:
    """Checks what it can without the network, so that a mistake shows before any long work."""

    def __init__(self, name: str, *, private: bool = False) -> None:
        self._hub = import_extra("huggingface_hub", "hub")
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(name)
        except ValueError as error:
            raise UserError(f"'{name}' cannot name a repository. Write USER/NAME.") from error
        if not self._hub.get_token():
            raise UserError(f"You are not logged in to the Hub. {_LOG_IN}")
        self._name, self._private = name, private
        self._api = self._hub.HfApi(library_name="elasticrl")

    def push(self, folder: Path, names: Sequence[str]) -> str:
        """In one commit, make these files as they are in `folder`, where some may be absent.

        No other file is sent or touched. Returns the repository's URL.
        """
        hub, api = self._hub, self._api
        here = [name for name in names if (folder / name).is_file()]
        with self._errors_explained(folder):
            url = api.create_repo(self._name, private=self._private or None, exist_ok=True)
            there = api.model_info(url.repo_id)
            if self._private and not there.private:
                raise UserError(
                    f"{url.repo_id} exists and is public, so nothing was pushed. Make it private, "
                    f"or leave out --private. The export is in {folder}."
                )
            stale = {file.rfilename for file in there.siblings or ()} & set(names) - set(here)
            operations = [hub.CommitOperationAdd(name, folder / name) for name in here]
            operations += [hub.CommitOperationDelete(name) for name in sorted(stale)]
            api.create_commit(url.repo_id, operations, commit_message="Export a policy")
        return str(url)

    @contextlib.contextmanager
    def _errors_explained(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # which kinds depends on the client's HTTP library
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = getattr(error, "server_message", None) or str(error) or type(error).__name__
            is_refusal = status in (401, 403)
            raise (UserError if is_refusal else RunError)(
                f"Cannot push to {self._name} at {self._api.endpoint}: "
                f"{' '.join(cause.split())[:300].rstrip('.')}. "
                f"{_LOG_IN + ' ' if is_refusal else ''}The export is in {folder}: "
                "`hf upload` can send it as it is."
            ) from error

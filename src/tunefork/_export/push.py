"""Uploading an export to the Hugging Face hub."""

import json
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id

from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.terminal import say
from tunefork._export.base import LOADED_FILE
from tunefork._runs.outputs import read_listing

_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write there."
_ALREADY_EXISTS = 409


def refuse_impossible_push(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise RefusedError(f"--push takes a repository's name, as in owner/name, and not {repository!r}.") from None
    if not get_token():
        raise RefusedError(f"--push needs a token. {_LOG_IN}")


def push(folder: Path, repository: str, is_public: bool) -> str:
    """In one commit, so a broken upload changes no file there. Gives the repository's address."""
    api, is_kept = HfApi(), f"The export is whole in {folder}; give the command again with --overwrite."
    say(f"Uploading to {repository}.")
    try:
        repository, earlier = _repository(api, repository, is_public)
        names = listing.files if (listing := read_listing(folder)) else []
        operations: list[Any] = [CommitOperationAdd(name, _without_paths(folder / name)) for name in names]
        # A loader would mix the files of an earlier export with these.
        operations += [
            CommitOperationDelete(name) for name in earlier if name not in names and LOADED_FILE.fullmatch(name)
        ]
        api.create_commit(repository, operations, commit_message="Upload a model that tunefork trained")
    except (httpx.HTTPError, OfflineModeIsEnabled, RuntimeError, ValueError, OSError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise RefusedError(f"The hub refuses the token for {repository}. {_LOG_IN} {is_kept}") from None
        raise RunFailedError(f"The upload to {repository} failed: {first_line(error)} {is_kept}") from None
    return f"{api.endpoint}/{repository}"


def _repository(api: HfApi, name: str, is_public: bool) -> tuple[str, list[str]]:
    """Its full name, and the files that it has."""
    try:
        return api.create_repo(name, private=not is_public).repo_id, []
    except HfHubHTTPError as error:
        # A token for one repository may not create any.
        if error.response.status_code not in (_ALREADY_EXISTS, 403):
            raise
        if error.response.status_code == 403 and not api.repo_exists(name):
            raise
    name = name if "/" in name else f"{api.whoami()['name']}/{name}"
    info = api.model_info(name)
    if not info.private and not is_public:
        raise RefusedError(f"{name} exists and is public, so nothing was uploaded. Add --public, or name another.")
    if info.private and is_public:
        say(f"{name} exists and stays private. Its settings page can make it public.")
    return name, [file.rfilename for file in info.siblings or ()]


def _without_paths(path: Path) -> Path | bytes:
    """A config names the folder that its model came from."""

    def cleaned(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(item, name) for name, item in value.items()}
        is_path = isinstance(value, str) and key.endswith(("_path", "_file", "_dir")) and PurePath(value).is_absolute()
        return PurePath(value).name if is_path else value

    if not path.name.endswith("config.json"):
        return path
    stored = json.loads(path.read_bytes())
    return path if (own := cleaned(stored, "")) == stored else (json.dumps(own, indent=2) + "\n").encode()

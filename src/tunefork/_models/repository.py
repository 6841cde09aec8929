"""A model's files, in a folder or at one commit on the hub.

transformers takes any failure to fetch an optional file for its absence, and would load another model without a word.
So each such file is fetched here first, where only a 404 means that it is absent.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import httpx, validate_repo_id

from tunefork._core.errors import RefusedError, first_line
from tunefork._core.terminal import warn

_COMMIT = re.compile("[0-9a-f]{40}")
# A repository of a model, an adapter or a tokenizer has one of these.
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder, or a name on the hub."""
    commit: str | None = None
    """None for a folder."""
    is_offline: bool = False
    # A mirror's 404 may lack the header by which the cache would remember it.
    _absent: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"revision": self.commit, "local_files_only": self.is_offline} if self.commit else {}

    def files(self, filenames: Iterable[str]) -> list[Path | None]:
        """All at once, since each may wait for an answer from the hub."""
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self.file, filenames))

    def file(self, filename: str) -> Path | None:
        if not self.commit:
            return path if (path := Path(self.name, filename)).is_file() else None
        cached = try_to_load_from_cache(self.name, filename, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)
        # The cache also remembers a 404. A branch may have gained the file since.
        if cached is not None and (self.is_offline or _COMMIT.fullmatch(self.commit)):
            return None
        if self.is_offline and filename == "generation_config.json":
            warn(f"The cache does not tell whether {self.name} has a {filename}, which may name more stop tokens.")
        if self.is_offline or filename in self._absent:
            return None
        if not (found := _download(self.name, filename, self.commit)):
            self._absent.add(filename)
        return found


def open_repository(name: str, revision: str | None = None) -> Repository:
    """A branch or a tag is resolved once, so that all files come from one commit."""
    if Path(name).is_dir():
        return Repository(name)
    if Path(name).is_absolute() or name.startswith((".", "~")) or Path(name).exists():
        raise OSError("it is a file" if Path(name).exists() else "there is no such folder")
    validate_repo_id(name)
    asked = Repository(name, revision or "main", is_offline_mode())
    is_cached = any(isinstance(try_to_load_from_cache(name, each, revision=revision), str) for each in _CONFIGS)
    if is_cached and not asked.is_offline and not _is_reachable(name):
        warn(f"The hub cannot be reached, so {name} is read from the cache.")
        asked = replace(asked, is_offline=True)
    for filename in _CONFIGS:
        if path := asked.file(filename) if asked.is_offline else _download(name, filename, revision or "main"):
            return replace(asked, commit=path.parent.name)
    if asked.is_offline:
        raise RefusedError(f"{name} is not in the cache at {asked.commit}, and HF_HUB_OFFLINE is set. Unset it once.")
    raise OSError("it has no config.json")


def _is_reachable(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, _CONFIGS[0]))
    except HfHubHTTPError:
        return True
    except httpx.TransportError:
        return False
    return True


def _download(name: str, filename: str, revision: str) -> Path | None:
    """huggingface_hub retries, and falls back on its cache."""
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except (HfHubHTTPError, LocalEntryNotFoundError, httpx.HTTPError) as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
    if isinstance(cause, RevisionNotFoundError):
        raise RefusedError(f"{name} has no branch, tag or commit {revision!r}. Check --revision.")
    if status in (401, 403) or isinstance(cause, RepositoryNotFoundError):
        raise OSError(
            f"it is no folder, and the hub answers {status}. Check the name. If the model is private or gated, ask for "
            "access on its page, and log in with `hf auth login` or set HF_TOKEN"
        )
    # The second is a 404 that the cache remembers.
    if status == 404 or try_to_load_from_cache(name, filename, revision=revision) is not None:
        return None
    problem = f"the hub answers {status}" if status else f"the connection to the hub failed ({first_line(cause)})"
    raise RefusedError(
        f"Cannot fetch {filename} of {name}: {problem}. Try again later, or set HF_HUB_OFFLINE=1 to use only the cache."
    )

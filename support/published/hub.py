"""Getting a published model's files from the Hugging Face Hub, or from a folder."""

import re
from pathlib import Path
from typing import Any

from support.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SMALL_FILES = ["*.json", "merges.txt", "*.jinja"]  # all but the weights


def explain(name: str, error: BaseException) -> UserError:
    """Tell a gated repository from a missing one, and both from a Hub that can't be reached."""
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    kinds = {type(cause).__name__ for cause in causes}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds or "is a gated" in str(error):
        return UserError(f"{name} is gated: accept its terms on huggingface.co, then log in or set HF_TOKEN")
    if kinds & {"RepositoryNotFoundError", "RevisionNotFoundError", "DatasetNotFoundError"} or 404 in statuses:
        return UserError(f"{name} is no local path and was not found on the Hub; if it is private, set HF_TOKEN")
    if statuses & {401, 403}:
        return UserError(f"{name} is no local path, and the Hub refused access to it; check the name and HF_TOKEN")
    reason = str(causes[-1]).strip().partition("\n")[0]
    return UserError(f"{name} is no local path and is not cached, and the Hub can't be reached: {reason}")


def fetch(name: str, patterns: list[str], revision: str | None = None, cache_first: bool = False) -> Path:
    """The folder that holds those files of `name`. Falls back on the cache when the Hub can't be reached."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or not HUB_ID.fullmatch(name) or name.startswith("runs/"):
        raise UserError(f"{name} is neither a folder nor a Hub id")
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):  # shown only for a download that takes a while
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    if cache_first:
        cached = [try_to_load_from_cache(name, file) for file in patterns]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
    ignored = ["*/optimizer.pt"] if any("/" in pattern for pattern in patterns) else ["*/*"]
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=Bar)
        )
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise explain(name, error) from None

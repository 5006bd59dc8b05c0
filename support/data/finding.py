"""The files that a folder, a glob or a URL stands for, and what is a dataset instead."""

import glob
import re
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests

from support import hub
from support.data import splits
from support.data.text_files import format_of, unicode_of, without_compression
from support.errors import UserError, blaming, note, require
from support.files import atomic_write, digest, lock_for, natural_order

_NOT_DATA = re.compile(
    r"(.*/)?(\..*|__MACOSX/.*|__pycache__/.*|~\$.*|thumbs\.db|desktop\.ini|dataset_(infos?|dict)\.json|.*\.zip"
    r"|readme([-_.]\w{2,5})?(\.(md|txt|rst))?|(licen[cs]e|copying)(\.(md|txt|rst))?)",
    re.IGNORECASE,
)
_URLS = ("http://", "https://")
_PAUSES = (1, 2)  # seconds between the tries of a download


def find_files(data: str, data_dir: Path, guess_splits: bool) -> dict[str, list[Path]]:
    """By split. A dataset has none, since the datasets library reads it."""
    path = Path(data).expanduser()
    if data.startswith(_URLS):
        return {"train": [_download(data, data_dir)]}
    if path.is_dir() and not saved_parts(path):
        return _find(path, guess_splits)
    if folder_of(data).is_dir() or is_on_the_hub(data):
        return {}
    if glob.has_magic(data):
        return _find(path, guess_splits)
    raise UserError(f"data: there is no file or folder {data} (a Hub dataset is written owner/name[:subset])")


def _download(url: str, data_dir: Path) -> Path:
    path = data_dir / "downloads" / digest(url) / (Path(unquote(urlsplit(url).path)).name.lstrip(".") or "download")
    with lock_for(path.parent), blaming(f"could not download {url}: ", requests.RequestException):
        if path.exists():
            return path
        for pause in _PAUSES:
            with suppress(requests.RequestException):
                return _fetch(url, path)
            time.sleep(pause)
        return _fetch(url, path)


def _fetch(url: str, path: Path) -> Path:
    with requests.get(url, stream=True, timeout=(10, 60)) as response:
        is_final = 400 <= response.status_code < 500 and response.status_code != 429
        require(not is_final, f"could not download {url}: the server answers with the status {response.status_code}")
        response.raise_for_status()
        is_a_page = "text/html" in response.headers.get("content-type", "") and ".htm" not in path.name
        require(not is_a_page, f"{url} is a web page, not a data file; use the link to the raw file")
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            file.writelines(response.iter_content(1 << 20))  # raises if the body is cut short
    return path


def _named(paths: list[Path], root: Path) -> str:
    return ", ".join(str(path.relative_to(root)) for path in paths[:20]) + ", ..." * (len(paths) > 20)


def _is_readable(path: Path) -> bool:
    return format_of(path) != "text" or without_compression(path).suffix.lower() == ".txt" or bool(unicode_of(path))


def _find(path: Path, guess_splits: bool) -> dict[str, list[Path]]:
    """The files of a folder or a glob, by split."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = f"{glob.escape(str(path))}/**/*" if root == path else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True, include_hidden=True))
    found = sorted((match for match in matches if not match.is_dir()), key=natural_order)
    is_hrms = any(file.name.endswith("__inputs.npy") for file in found)
    require(
        not is_hrms, f"{path} has HRM's .npy arrays, which are not read; give the CSV file that they were made from"
    )
    files = [
        file for file in found if not _NOT_DATA.fullmatch(file.relative_to(root).as_posix()) and _is_readable(file)
    ]
    if left_out := sorted({*found} - {*files}):
        note(f"{path}: left out {len(left_out):,} files that are not data, or are archives: {_named(left_out, root)}")
    require(files, f"there are no data files in {path}")

    named = splits.of_files([file.relative_to(root) for file in files]) if guess_splits else {}
    by_split: dict[str, list[Path]] = {}
    for file in files:
        by_split.setdefault(named.get(file.relative_to(root)) or "train", []).append(file)
    has_only_held_out = root == path and by_split.keys() == {"val", "test"}
    require(not has_only_held_out, f"{path} has validation and test files, but none to train on; name one")
    if len(by_split) == 1 or "train" not in by_split:
        return {"train": files}
    guesses = "".join(f"\n  {len(paths):,} {split}: {_named(paths, root)}" for split, paths in by_split.items())
    note(f"{path}, by the names in it (pass --guess_splits=False to read it as one):{guesses}")
    return by_split


def folder_of(data: str) -> Path:
    return Path(data.partition(":")[0]).expanduser()


def is_on_the_hub(data: str) -> bool:
    """owner/name[:subset[:split]], but not a mistyped path."""
    path = folder_of(data)
    is_a_path = path.parent.is_dir() or format_of(path) != "text" or path.suffix.lower() in (".txt", ".gz")
    return bool(hub.HUB_ID.fullmatch(path.as_posix())) and not is_a_path


def is_remote(data: str) -> bool:
    return data.startswith(_URLS) or is_on_the_hub(data)


def saved_parts(folder: Path) -> list[Path]:
    """The splits that `save_to_disk` wrote here: the folder itself, or folders in it."""
    places = [folder, *sorted(folder.glob("*/"), key=natural_order)]
    return [place for place in places if (place / "state.json").exists() and (place / "dataset_info.json").exists()]

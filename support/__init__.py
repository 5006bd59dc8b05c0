"""The machinery under the scripts, one job a file. Nothing here imports a script.

Imports go one way: runs/, then data/, then published/, then the files of this folder. Only archs.py looks back.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {  # release 0.1 had these modules directly under support/
    "data": "records sources corpus encoding shards tokenizer conversations chat examples",
    "published": "hub hf hf_config adapter gpt2 deepseek",
    "runs": "checkpoint run run_folder runlog mirror job loading",
}
_MOVED = {f"support.{name}": f"support.{folder}.{name}" for folder in _FOLDERS for name in _FOLDERS[folder].split()}


class _OldPaths(MetaPathFinder, Loader):
    """An old path gives the moved module itself, so classes and pickles stay the same. Nothing is imported unasked."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_OldPaths())

"""The machinery under the scripts, one job a file. Nothing here imports a script.

Imports go one way: runs/, then data/, then published/, then the files of this folder. Only archs.py looks back.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {  # release 0.1 had these modules directly under support/
    "data": "records sources corpus encoding shards tokenizer conversations chat examples",
    "published": "hub hf hf_config adapter gpt2 deepseek",
    "runs": "checkpoint run run_folder runlog mirror job loading",
}
_MOVED = {f"support.{name}": f"support.{folder}.{name}" for folder in _FOLDERS for name in _FOLDERS[folder].split()}


class _Aliases(MetaPathFinder, Loader):
    """Imports a module under a second name. Both names give the one module, so classes and pickles stay the same."""

    def __init__(self, real_name: Callable[[str], str | None]) -> None:
        self.real_name = real_name

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:  # type: ignore[override]
        return ModuleSpec(name, self) if self.real_name(name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(str(self.real_name(module.__name__)))


sys.meta_path.append(_Aliases(_MOVED.get))

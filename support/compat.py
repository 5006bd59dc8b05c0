"""Every import path and name that is kept only because a release had it. Nothing is imported until it is asked for."""

import importlib
import sys
from contextlib import nullcontext
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
_MOVED = {  # old: new. Each is a module or module:name. In "a,b": "*", the star is a, and then b
    # 0.1
    "support.records,sources,corpus,shards,tokenizer,conversations,chat,examples": "support.data.*",
    "support.hub,hf,hf_config,adapter,gpt2,deepseek": "support.published.*",
    "support.checkpoint,run,run_folder,runlog,mirror,job,loading": "support.runs.*",
    "support.encoding": "support.data.corpus",
    "prepare_data:MAX_VAL_TOKENS,SourceSettings,load_corpus": "support.data.preparation:*",
    "sft_lora:load_examples": "support.data.examples:*",
    "support.batches:mix": "support.batches:hash_ints",
    "support.data.records:plain": "support.data.rows:normalized_name",
    "support.evaluate:spread": "support.evaluate:evenly_spaced",
    "support.files:whole": "support.compat:_whole",
    "support.hardware:explain_out_of_memory": "support.errors:*",
    "support.parallel:like": "support.parallel:placed_like",
    "support.published.hf:LORA_TARGETS": "support.archs:*",
    "support.runs.job:choose_model": "support.runs.model_keys:*",
    # 0.2
    "support.data.encoding": "support.data.corpus",
    "support.data.omissions": "support.data.templates",
    "support.data.roles": "support.data.rows",
    "support.hf_names": "support.archs",
    "support.runs.branching": "support.runs.resuming",
    "support.runs.provenance": "support.runs.checkpoint",
    "support.runs.workers": "support.runs.sweep_runner",
    "support.data.records:as_text,without_fillers": "support.data.rows:*",
    "support.data.records:without_compression,is_readable,looks_like_json_lines": "support.data.text_files:*",
    "support.files:same_content": "support.runs.legacy:*",
    "support.kernels:KV,LayerCache": "support.cache:*",
    "support.kernels:is_lone_token,halt_lone_token": "support.cpu_kernels:*",
    "support.kernels:repeat_rows": "support.loop:_repeat_rows",
    "support.parallel:compile_blocks,replicate,reducing": "support.compat:_*",
    "support.runs.job:check_trainable,check_depth_keys,check_fit,inert_depth_keys": "support.runs.checks:*",
    "support.runs.run_folder:READING": "support.runs.legacy:*",
    "support.runs.run_folder:differences,check_same": "support.runs.resuming:*",
}


def _expanded() -> dict[str, str]:
    """With one entry for each module or name."""
    table: dict[str, str] = {}
    for old, new in _MOVED.items():
        owner, separator, names = old.rpartition(":" if ":" in old else ".")
        table |= {f"{owner}{separator}{name}": new.replace("*", name) for name in names.split(",")}
    return table


_TABLE = _expanded()
_WITH_OLD_NAMES = {old.partition(":")[0] for old in _TABLE if ":" in old}


def _old_name(module: str, name: str) -> Any:
    if f"{module}:{name}" not in _TABLE:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    module, _, name = _TABLE[f"{module}:{name}"].partition(":")
    return getattr(importlib.import_module(module), name)


def _is_ours(spec: ModuleSpec | None) -> bool:
    return spec is not None and Path(str(spec.origin)).resolve().is_relative_to(_ROOT)


class _LoaderOfOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_old_name, module.__name__)
        super().exec_module(module)


class _OldPaths(MetaPathFinder, Loader):
    """An old path gives the moved module itself, so classes and pickles stay the same."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name in _WITH_OLD_NAMES and (spec := PathFinder.find_spec(name, path)) and _is_ours(spec):
            spec.loader = _LoaderOfOldNames(name, str(spec.origin))
            return spec
        return ModuleSpec(name, self) if name in _TABLE else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_TABLE[module.__name__])


def _install() -> None:
    sys.meta_path.insert(0, _OldPaths())
    for name in _WITH_OLD_NAMES & sys.modules.keys():  # a script that is being imported, and has imported support/
        if _is_ours(sys.modules[name].__spec__):
            vars(sys.modules[name])["__getattr__"] = partial(_old_name, name)


# What train.py now does itself


def _compile_blocks(model: Any) -> None:
    import torch

    for part in model.compilable():
        compiled = torch.compile(part.forward)
        part.forward = importlib.import_module("support.parallel")._for_training(compiled, dynamic_batch=True)


def _replicate(model: Any, world: Any, sharded: bool) -> Any:
    import torch

    if sharded or not torch.distributed.is_initialized():
        return model
    options: Any = {"init_sync": False, "broadcast_buffers": False, "gradient_as_bucket_view": True}
    return torch.nn.parallel.DistributedDataParallel(model, **options)


def _reducing(module: Any, now: bool) -> Any:
    return module.no_sync() if hasattr(module, "no_sync") and not now else nullcontext()


def _whole(path: Path, *, over_a_folder: bool = True) -> Any:
    return importlib.import_module("support.files").atomic_write(path, over_a_folder=over_a_folder)

"""An export that brings our code: the model's own files, the wrapper that transformers runs, a config and a card.

We open such a folder from its config.json alone, with the classes of this checkout. Nothing in it is run.
"""

import ast
import dataclasses
import sys
from pathlib import Path
from typing import Any

from loading.classes import classes
from loading.stored import stored_config
from support import archs, code
from support.data.tokenizer import Tokenizer
from support.errors import UserError
from support.options import keys

_ROOT = Path(__file__).parents[2]
_MODEL_TYPE = "looplab"
_WRAPPER = "modeling_looplab"
_SCRIPTS = {"train", "sft_lora", "eval", "sample", "looplab"}  # which would bring all the rest
_STAND_INS = "from model import TransformerConfig as Config", "from model import Transformer as Model"
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [looplab]
---

# {name}

{about}

It has {params:,} parameters, and runs at n_loops={n_loops} unless it is told otherwise. The Python files here are
looplab's own, under the MIT licence. They need torch 2.11 or later, and transformers.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # or the id of this repository
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, n_loops={n_loops})
prompt = tokenizer({prompt!r}, return_tensors="pt")
print(tokenizer.decode({call}[0]))
```

`generate` and the model itself also take `n_loops`, and `from_pretrained` takes those of the options below that leave
the tensors' shapes alone. `looplab.load(folder)` runs none of the code here.

| option | value |
|---|---|
{keys}
"""


def is_wrapped(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") == _MODEL_TYPE


def to_config(arch: str, config: Any, seed: int, answers_in_place: bool) -> dict[str, Any]:
    names = {"AutoConfig": "LooplabConfig", "AutoModel": "LooplabModel", "AutoModelForCausalLM": "LooplabForCausalLM"}
    if answers_in_place:
        names |= dict.fromkeys(["AutoModelForCausalLM", "AutoModelForMaskedLM"], "LooplabForMaskedLM")
    return {
        "model_type": _MODEL_TYPE,
        "architectures": [names["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{_WRAPPER}.{name}" for auto, name in names.items()},
        "arch": arch,
        "source": code.hashes(archs.FILES.get(classes(arch)[1].__module__, {})),
        "n_loops": config.default_depth(),
        "seed": seed,
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "num_attention_heads": config.n_heads,
        "max_position_embeddings": max(config.seq_len, config.max_positions),
        "model_keys": dataclasses.asdict(config),
    }


def from_config(raw: dict[str, Any], name: str) -> tuple[str, Any]:
    try:
        config = as_saved(raw, name)
        is_as_trained = raw["n_loops"] == config.default_depth()
        return raw["arch"], config if is_as_trained else config.with_keys(n_loops=raw["n_loops"], test_loops=0)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{name}, config.json is damaged: {error!r}") from None


def as_saved(raw: dict[str, Any], name: str) -> Any:
    """The config whose tensors the folder has. transformers may have resized them, or set another n_loops."""
    resized = {"vocab_size": raw["vocab_size"]} if "vocab_size" in raw else {}
    return stored_config(raw["arch"], raw["model_keys"] | resized, name)


def write_code(folder: Path, arch: str) -> None:
    """The wrapper, the model's file, and all of ours that those import."""
    wrapper = Path(__file__).with_name("in_transformers.py").read_text("utf-8")
    for line, own in zip(_STAND_INS, classes(arch), strict=True):
        wrapper = wrapper.replace(line, f"from {own.__module__} import {own.__name__} as {line.split()[-1]}")
    sources = {_WRAPPER: wrapper}
    for_later = list(sources)
    while for_later:
        module = for_later.pop()
        sources[module], imported = _with_relative_imports(sources[module])
        for new in imported - sources.keys():
            sources[new] = Path(str(_own_file(new))).read_text("utf-8")
            for_later.append(new)
    # transformers copies a file to its cache only if the wrapper has `from .file import`.
    imports = [f"from .{_stem(module)} import __doc__ as _\n" for module in sorted(sources) if module != _WRAPPER]
    sources[_WRAPPER] += "\n\n" + "".join(imports)
    if len(set(map(_stem, sources))) < len(sources):
        raise UserError(f"two of the model's files have the same name: {', '.join(sorted(sources))}")
    for module, source in sources.items():
        (folder / f"{_stem(module)}.py").write_text(source, "utf-8")
    code.keep(classes(arch)[1].__module__, folder)


def _stem(module: str) -> str:
    """support.kernels becomes support_kernels, so that it can't clash with a user's file."""
    return module.replace(".", "_")


def _own_file(module: str) -> Path | None:
    """Of a module or a package in this checkout, or beside a user's model. None for one that pip installed."""
    names = f"{module.replace('.', '/')}.py", f"{module.replace('.', '/')}/__init__.py"
    loaded = getattr(sys.modules.get(module), "__file__", None)
    folders = [_ROOT, *map(Path, sys.path)]
    places = [Path(loaded)] if loaded else [folder / name for folder in folders for name in names]
    if not (file := next((place.absolute() for place in places if place.is_file()), None)):
        return None
    is_installed = any(map(file.is_relative_to, (sys.prefix, sys.base_prefix))) or "site-packages" in file.parts
    is_looplabs = file.parent == _ROOT / "recipes" or file in [_ROOT / name for name in names]
    return file if is_looplabs or not is_installed else None


def _is_ours(module: str) -> bool:
    return bool(file := _own_file(module)) and Path(str(file)).name != "__init__.py"


def _with_relative_imports(source: str) -> tuple[str, set[str]]:
    """The source for a folder in which all our files lie side by side, and the modules of ours that it imports."""
    lines, imported = source.split("\n"), set()
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in statements:
        origin, first = getattr(node, "module", None), node.lineno - 1
        modules = {a.asname or a.name: f"{origin}.{a.name}" if origin else a.name for a in node.names}
        is_a_script = bool(_SCRIPTS & {origin, *modules.values()})
        reads_a_package = any(_own_file(origin or name) and not _is_ours(name) for name in modules.values())
        if is_a_script or (reads_a_package and not (origin and _is_ours(origin))):
            raise UserError(f"an export can't carry `{ast.unparse(node)}`: only files that are no script or package")
        if origin and _is_ours(origin):  # from support.kernels import attend
            lines[first] = lines[first].replace(f"from {origin} ", f"from .{_stem(origin)} ", 1)
            imported.add(origin)
        elif any(map(_is_ours, modules.values())):  # from support import kernels; import support.kernels as K
            if any("." in alias.name and not alias.asname for alias in node.names):
                raise UserError(f"an export can't carry `{ast.unparse(node)}`; give the module a name with `as`")
            written = (_imported_as(module, name) for name, module in modules.items())
            blank = [""] * ((node.end_lineno or node.lineno) - node.lineno)  # so that the other lines keep their place
            lines[first : node.end_lineno] = [" " * node.col_offset + "; ".join(written), *blank]
            imported |= set(filter(_is_ours, modules.values()))
    return "\n".join(lines), imported


def _imported_as(module: str, name: str) -> str:
    statement = f"from . import {_stem(module)}" if _is_ours(module) else f"import {module}"
    return statement if statement.endswith(f" {name}") else f"{statement} as {name}"


def write_card(folder: Path, name: str, arch: str, config: Any, params: int, prompt: str, tokenizer: Tokenizer) -> None:
    about = (sys.modules[classes(arch)[1].__module__].__doc__ or arch).partition("\n\n")[0]
    if tokenizer.answers_in_place:
        about += f"\n\nIt was trained on {tokenizer.name}. Its answers are the likeliest tokens at each position of one"
        about += " forward pass, and its labels are not shifted."
        about += " If it can tell that its loops were enough, the output has `is_done`."
    shown = [key for key in keys(type(config)) if key not in (*config.training_keys, *config.inert())]
    table = "\n".join(f"| `{key}` | `{getattr(config, key)}` |" for key in shown)
    generates = config.can_decode() and not tokenizer.answers_in_place
    call = "model.generate(**prompt, max_new_tokens=20)" if generates else "model(**prompt).logits.argmax(-1)"
    example = {"n_loops": config.default_depth(), "prompt": prompt, "call": call}
    card = _CARD.format(name=name, about=about, params=params, keys=table, **example)
    (folder / "README.md").write_text(card, "utf-8")

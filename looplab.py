"""looplab from Python.

    import looplab
    model, tokenizer = looplab.load("runs/quickstart")
    trace = model.trace(tokenizer.prompt("def main("), n_loops=12)
    print(trace.states.shape, trace.logits.shape, trace.depth)
    print(looplab.generate(model, tokenizer, "def main(", max_new_tokens=40))

The wheel installs this file as the package's __init__. There and in a checkout, `looplab.ultron` is `ultron` itself,
and so for every other file, since they import each other by their short names.
"""

from __future__ import annotations

import importlib
import runpy
import sys
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from model import LanguageModel
    from support.data.tokenizer import Tokenizer

_HERE = Path(__file__).resolve().parent
# What our files import each other by. Once these are imported, so can be all that is in them
_LIBRARY = [
    "support",
    "loading",
    "model",
    "ultron",
    "latent_attention",
    "looped_qwen",
    "repeated",
    "tasks",
    "configurator",
]
_LIBRARY += ["extras"] * (_HERE / "extras").is_dir()


def load(
    place: str | PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    base: str | PathLike[str] | None = None,
    **keys: Any,
) -> tuple[LanguageModel, Tokenizer]:
    """The model at a path or model id, as for --model, frozen and in eval mode, and its tokenizer.

    `keys` are model options that leave the shapes of its weights alone, such as n_loops or loop_layers; or `arch`, the
    file of a model of your own.
    `base` is where an adapter's base model is, if not where the adapter says.
    """
    _import_library()
    from configurator import Arguments
    from loading.changes import with_options
    from loading.classes import model_schemas
    from loading.models import open_model
    from support.errors import UserError
    from support.hardware import World

    dtype = str(dtype).removeprefix("torch.")
    if dtype not in ("auto", "float32", "bfloat16", "float16", "float64"):
        raise UserError(f"dtype takes auto, float32, bfloat16, float16 or float64, but got {dtype!r}")
    arguments = Arguments([f"--{key}={value}" for key, value in keys.items()])
    model_schemas(arguments)  # which imports the file that `arch` names
    stored = open_model(str(place), base=str(base) if base else None)
    arguments.without(["arch"]).check(None, model_schemas(arguments))
    stored = with_options(stored, arguments)
    return stored.load(World.detect(str(device), dtype)), stored.read_tokenizer()


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: str = "",
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    n_loops: int | None = None,
    draft_loops: int = 0,
    draft_tokens: int = 4,
    chat: bool | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> str:
    """The text that follows the prompt, up to end-of-text; or for a task's problem, the line of its answers.

    If the model was tuned on chats, the prompt is a user's turn, and this is the answer. `chat` overrules that.
    With `draft_loops`, `draft_tokens` at a time are drafted at that depth, and checked in one pass at `n_loops`.
    """
    from support.errors import require
    from support.generate import Decoding, Drafting, stream_text

    require(draft_loops or draft_tokens == 4, "draft_tokens has no effect without draft_loops")
    in_one_pass = draft_loops and tokenizer.answers_in_place
    require(not in_one_pass, "draft_loops has no effect with a task whose answers come from one pass")
    if n_loops is not None:
        model.check_depth(n_loops)
    drafting = Drafting(draft_loops, draft_tokens) if draft_loops else None
    how = Decoding(max_new_tokens, temperature, top_k, top_p, n_loops, drafting=drafting)
    if chat or (chat is None and prompt and tokenizer.expects_chat):
        from extras.chat.rendering import Chat

        template = Chat(tokenizer, variables=chat_template_kwargs)
        ids = template.prompt([{"role": "user", "content": prompt}])
        return "".join(text for _, text, _ in stream_text(model, template.tokenizer, [ids], how)).strip()
    require(not chat_template_kwargs, "chat_template_kwargs has no effect without chat")
    ids = tokenizer.prompt(tokenizer.as_read(prompt, model.config))
    text = "".join(text for _, text, _ in stream_text(model, tokenizer, [ids], how))
    require(text or not tokenizer.answers_in_place, "no solution found. The puzzle has none, or needs a larger n_loops")
    return text


def _is_ours(spec: ModuleSpec | None) -> bool:
    if spec is None or spec.origin is None:
        return False
    return Path(spec.origin).resolve() in (_HERE / f"{spec.name}.py", _HERE / spec.name / "__init__.py")


def _refuse_namesakes(names: list[str]) -> None:
    for name in names:
        if name in sys.modules and not _is_ours(sys.modules[name].__spec__):
            raise ImportError(
                f"looplab has a module named {name!r}, but another is already imported: {sys.modules[name]!r}. "
                "Rename that one, or use looplab in a process of its own"
            )


def _import_library(*more: str) -> None:
    """Import our files by their short names, whatever else is on the path. Not done sooner, since torch is slow."""
    names = [*_LIBRARY, *(module.partition(".")[0] for module in more)]
    _refuse_namesakes(names)
    for name in set(names) - set(sys.modules):
        if (other := PathFinder.find_spec(name)) and other.origin and not _is_ours(other):
            warnings.warn(f"from now on `import {name}` gives looplab's, and not {other.origin}", stacklevel=3)
    sys.path.insert(0, str(_HERE))
    try:
        for module in [*_LIBRARY, *more]:
            importlib.import_module(module)
    finally:
        sys.path.remove(str(_HERE))


class _ShortNames(MetaPathFinder, Loader):
    """Makes `looplab.NAME` the very module that `NAME` is."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "looplab" or module in ("", "__main__"):
            return None
        return ModuleSpec(name, self) if PathFinder.find_spec(module.partition(".")[0], [str(_HERE)]) else None

    def exec_module(self, module: ModuleType) -> None:
        short_name = module.__name__.removeprefix("looplab.")
        _import_library(short_name)
        sys.modules[module.__name__] = sys.modules[short_name]


if __name__ == "__main__":  # `python -m looplab` in a checkout
    runpy.run_path(str(_HERE / "__main__.py"), run_name="__main__")
else:
    _refuse_namesakes(_LIBRARY)
    __path__ = [str(_HERE)]
    sys.meta_path.insert(0, _ShortNames())
    sys.path.append(str(_HERE))  # last, so that a model of one's own can import `model`, and no user's file is hidden

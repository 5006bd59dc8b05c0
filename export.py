"""Write a Hugging Face folder.

    python export.py --model=runs/transformer --out_dir=exported
    python export.py --model=runs/quickstart --n_loops=8 --out_dir=exported_ultron

A transformer needs no custom code, nor does plain repetition, which is written unrolled. Ouro and Nanbeige go back as
what they were. Any other model takes its own files along, and loads with trust_remote_code=True.

A fine-tune's best adapter is merged into its base, and comes with the chat template and stop token that were trained.
The model's own options (train.py --help) can be given too, if they leave the shapes of its weights alone.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from configurator import Arguments
from extras.hf import wrapped
from extras.hf.configs import LOOPED_FAMILIES, to_hf
from extras.hf.tokenizer import PretrainedTokenizer, in_hf_format
from extras.hf.weights import Naming, write_weights
from loading.changes import for_inference
from loading.classes import model_schemas
from loading.models import open_model
from loading.stored import Stored
from support import archs, board
from support.data.tokenizer import OURS, THEIR_CODE, Tokenizer
from support.errors import UserError, note, require
from support.files import atomic_write, write_json
from support.hardware import Precision
from support.options import Options, keys
from support.placing import Weights
from support.script import run_script

_MOST_LAYERS = 1024
_LLAMA_CPP_LAYERS = 512


@dataclass(frozen=True)
class Settings(Options):
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    out_dir: str = ""  # a new or empty folder
    dtype: Precision = "auto"  # auto: float32 if we trained it, which loses nothing; else that of its files
    arch: str | None = None  # the file of a model of your own, if it is not in the working folder
    base: str | None = None  # where an adapter's base model is, if not where the adapter says

    def __post_init__(self) -> None:
        require(self.model and self.out_dir, "give both --model=RUN and --out_dir=DIR")


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=model_schemas(arguments))
    s = arguments.build(Settings)
    folder = Path(s.out_dir).expanduser().resolve()
    stored = for_inference(open_model(s.model, base=s.base), arguments.without(set(keys(Settings)) - {"arch"}))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"out_dir={s.out_dir} is not empty; choose another, or remove it")
    published, own_tokenizer = stored.config.published or {}, stored.read_tokenizer()
    tokenizer = in_hf_format(own_tokenizer, own_tokenizer.has_start_token(stored.config))
    dtype: str = s.dtype
    if dtype == "auto":  # a short fine-tune moves many weights by less than a step of 16 bits
        as_published = {} if stored.data or stored.base_weights else published
        dtype = as_published.get("dtype") or as_published.get("torch_dtype") or "float32"
    written, config = _choose_form(stored, own_tokenizer)
    config |= {"eos_token_id": tokenizer.eos, "dtype": dtype, "torch_dtype": dtype}
    config |= {"bos_token_id": published.get("bos_token_id"), "_trained_on_chats": own_tokenizer.expects_chat}
    if own_tokenizer.is_for_puzzles:  # so that we still know how to pose them, also after transformers has saved it
        config["_puzzles"] = json.loads(own_tokenizer.files[OURS])

    with atomic_write(folder) as scratch:
        _write_tokenizer(scratch, tokenizer, config)
        write_weights(
            scratch,
            Naming(written.skeleton(), wrapped.is_wrapped(config)),
            _checked_weights(written),
            getattr(torch, dtype),
        )
        write_json(scratch / "config.json", config)
        if wrapped.is_wrapped(config):
            params = sum(p.numel() for p in stored.skeleton().parameters())
            wrapped.write_code(scratch, stored.arch)
            prompt = tokenizer.decode([0]) if tokenizer.alphabet else "The"
            prompt *= board.cells(stored.config.grid or "1x1")
            wrapped.write_card(scratch, folder.name, stored.arch, stored.config, params, prompt, own_tokenizer)
    unrolled = f", unrolled to {written.config.n_layers} layers" if written.arch != stored.arch else ""
    how = "; it loads with trust_remote_code=True" if "auto_map" in config else ""
    note(f"wrote {config['architectures'][0]} in {dtype} to {s.out_dir}{unrolled}{how}")
    if not wrapped.is_wrapped(config) and (fault := _differs_in_llama_cpp(written.config, config["model_type"])):
        note(f"this export is not for llama.cpp, which {fault}")
    if dtype != "float32":
        _say_what_is_rounded_away(stored, dtype)


def _choose_form(stored: Stored, tokenizer: Tokenizer) -> tuple[Stored, dict[str, Any]]:
    """The model as it is written, and its config.json: the first form that computes just what it does."""
    is_for_boards = tokenizer.is_for_puzzles and not tokenizer.has_start_token(stored.config)
    as_run = stored.run_as(stored.arch, n_loops=stored.config.default_depth(), test_loops=0)  # they know of one depth
    for candidate in [] if stored.config.kv_slots or is_for_boards else filter(None, [as_run, _unrolled(as_run)]):
        with suppress(UserError):
            return candidate, to_hf(candidate.arch, candidate.config)
    return stored, wrapped.to_config(stored.arch, stored.config, stored.seed, tokenizer.answers_in_place)


def _unrolled(stored: Stored) -> Stored | None:
    """Plain repetition, as a deeper model with copied layers."""
    config = stored.config
    if archs.unlooped(stored.arch) == stored.arch or config.between_loops != "identity":
        return None
    looped = config.looped()
    if (n_layers := config.n_layers + (config.n_loops - 1) * len(looped)) > _MOST_LAYERS:
        raise UserError(f"n_loops={config.n_loops} would unroll to {n_layers:,} layers; the limit is {_MOST_LAYERS:,}")
    order = [*range(looped.start), *[*looped] * config.n_loops, *range(looped.stop, config.n_layers)]
    published = None if (config.published or {}).get("model_type") in LOOPED_FAMILIES else config.published
    deeper = stored.run_as(archs.unlooped(stored.arch), n_loops=1, n_layers=len(order), published=published)

    sources = {name: name for name in _shapes(stored) if not name.startswith("layers.")}  # of each new tensor
    blocks = stored.skeleton().blocks()
    for new, old in enumerate(order):
        sources |= {f"layers.{new}.{name}": f"layers.{old}.{name}" for name in blocks[old].state_dict()}
    if sources.keys() != _shapes(deeper).keys():  # as with Ouro's extra norms, or DeepSeek's dense first layers
        return None

    def weights() -> Weights:
        own = _checked_weights(stored)
        return {name: own[source] for name, source in sources.items()}

    return dataclasses.replace(deeper, weights=weights)


def _shapes(stored: Stored) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in stored.skeleton().state_dict().items()}


def _checked_weights(stored: Stored) -> Weights:
    """Just the tensors that the config describes, each of which must have its shape."""
    shapes, weights = _shapes(stored), stored.weights()
    optional = {name for name in weights if any(part in name for part in stored.config.optional_tensors)}
    if unused := optional - shapes.keys():
        note(f"not used by the model as it is now, and left out: {', '.join(sorted(unused)[:4])}")
    if odd := shapes.keys() ^ (weights.keys() - unused):
        raise UserError(f"the config and the weights disagree on whether there is a tensor {min(odd)}")

    def read(name: str) -> torch.Tensor:
        if (tensor := weights[name]()).shape != shapes[name]:
            raise UserError(f"the tensor {name} has shape {tuple(tensor.shape)}; the config says {tuple(shapes[name])}")
        return tensor

    return {name: partial(read, name) for name in shapes}


def _write_tokenizer(folder: Path, tokenizer: PretrainedTokenizer, config: dict[str, Any]) -> None:
    """With what came with it: the base's defaults for sampling, and Ouro's or Nanbeige's code if that is to run it."""
    tokenizer.save(folder)
    defaults = json.loads(tokenizer.files.get("generation_config.json", "{}"))
    defaults.pop("_from_model_config", None)  # with that, transformers would let config.json replace them
    ids = {"bos_token_id": config["bos_token_id"]} | defaults | {"eos_token_id": sorted(tokenizer.stop_ids)}
    write_json(folder / "generation_config.json", ids)
    for name in THEIR_CODE:
        if not name.endswith(f"_{config['model_type']}.py"):
            (folder / name).unlink(missing_ok=True)
        elif not (folder / name).exists():
            note(f"the base had no {name}, which transformers needs; copy it from the model's own repository")


def _differs_in_llama_cpp(config: Any, family: str) -> str | None:
    """Its converter accepts these models without a word."""
    if config.sliding_window:
        return f"ignores sliding_window={config.sliding_window}, and computes something else on any longer text"
    if family == "nanbeige" and config.qk_norm:
        return "would leave out this model's QK norm"
    return f"can't run more than {_LLAMA_CPP_LAYERS} layers" if config.n_layers > _LLAMA_CPP_LAYERS else None


def _say_what_is_rounded_away(stored: Stored, dtype: str) -> None:
    """When the user has asked for 16 bits."""
    advice = "the default, float32, keeps all of it"
    if not stored.base_weights:
        if stored.data:
            note(f"the run's weights were float32, so {dtype} may round away part of what it learned; {advice}")
        return
    before, after = stored.base_weights(), stored.weights()
    update = error = 0.0
    for name in before.keys() & after.keys():
        if after[name] is not before[name] and (new := after[name]()).is_floating_point():
            update += float((new - before[name]()).square().sum())
            error += float((new - new.to(getattr(torch, dtype))).square().sum())
    if update:
        note(f"rounding to {dtype} is an error of {(error / update) ** 0.5:.1%} of the fine-tune's update; {advice}")


if __name__ == "__main__":
    run_script(main)

"""Write a Hugging Face folder that transformers loads with no custom code.

    python export.py --model=runs/transformer --out_dir=exported

A fine-tune's best adapter is merged into its base, and comes with the chat template and stop token that were trained.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import configurator
from model import require
from support.errors import UserError, note, run_script
from support.files import atomic_write, write_json
from support.hardware import Precision
from support.parallel import Weights
from support.published.hf import write_weights
from support.published.hf_config import to_hf
from support.runs.loading import Stored, open_model


@dataclass
class Settings:
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    out_dir: str = ""  # a new or empty folder
    dtype: Precision = "auto"  # auto: that of the published base, or float32

    def __post_init__(self) -> None:
        require(bool(self.model and self.out_dir), "give both --model=RUN and --out_dir=DIR")


def _checked_weights(stored: Stored) -> Weights:
    """Just the tensors that the config describes, each of which must have its shape."""
    shapes, weights = {name: t.shape for name, t in stored.skeleton().state_dict().items()}, stored.weights()
    if odd := shapes.keys() ^ weights.keys():
        raise UserError(f"the config and the weights disagree on whether there is a tensor {min(odd)}")

    def read(name: str) -> torch.Tensor:
        if (tensor := weights[name]()).shape != shapes[name]:
            raise UserError(f"the tensor {name} has shape {tuple(tensor.shape)}; the config says {tuple(shapes[name])}")
        return tensor

    return {name: partial(read, name) for name in weights}


def main(argv: list[str]) -> None:
    s = configurator.parse(argv, Settings, __doc__)
    folder, stored = Path(s.out_dir).expanduser().resolve(), open_model(s.model)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"out_dir={s.out_dir} is not empty; choose another, or remove it")
    config, tokenizer = to_hf(stored.arch, stored.config), stored.read_tokenizer().published()
    published = stored.config.published or {}
    dtype = (published.get("dtype") or published.get("torch_dtype") or "float32") if s.dtype == "auto" else s.dtype
    ids = {"bos_token_id": config.get("bos_token_id"), "eos_token_id": sorted(tokenizer.stop_ids)}
    config = config | ids | {"eos_token_id": tokenizer.eos, "dtype": dtype, "torch_dtype": dtype}
    with atomic_write(folder) as scratch:
        tokenizer.save(scratch)
        write_weights(scratch, stored.arch, _checked_weights(stored), getattr(torch, dtype))
        write_json(scratch / "config.json", config)
        write_json(scratch / "generation_config.json", ids)
    note(f"wrote {config['architectures'][0]} in {dtype} to {s.out_dir}")


if __name__ == "__main__":
    run_script(main)

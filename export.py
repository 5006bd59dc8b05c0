"""Write a Hugging Face folder that transformers loads with no custom code.

    python export.py --model=runs/transformer --out_dir=exported

A fine-tune's best adapter is merged into its base, and comes with the chat template and stop token that were trained.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

import configurator
from model import require
from support.errors import UserError, note, run_script
from support.files import atomic_write, write_json
from support.hardware import Precision
from support.published.hf import write_weights
from support.published.hf_config import to_hf
from support.runs.loading import open_model


@dataclass
class Settings:
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    out_dir: str = ""  # a new or empty folder
    dtype: Precision = "auto"  # auto: that of the published base, or float32

    def __post_init__(self) -> None:
        require(bool(self.model and self.out_dir), "give both --model=RUN and --out_dir=DIR")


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
        write_weights(scratch, stored.arch, stored.weights(), getattr(torch, dtype))
        write_json(scratch / "config.json", config)
        write_json(scratch / "generation_config.json", ids)
    note(f"wrote {config['architectures'][0]} in {dtype} to {s.out_dir}")


if __name__ == "__main__":
    run_script(main)

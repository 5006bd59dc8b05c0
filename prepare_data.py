"""Turn text into token shards.

    python prepare_data.py --data=corpus/ --tokenizer=gpt2 --out_dir=data/corpus
    python prepare_data.py config/ultron_small.py        # ahead of time, the shards that train.py would make

train.py does this by itself when it is given text. An interrupted preparation carries on from its last whole shard.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

from dataclasses import dataclass, replace

import train
from configurator import Arguments
from loading.classes import model_schemas
from loading.data import open_corpus, prepare
from loading.models import open_model
from support.data.settings import ROW_OPTIONS, DataSettings
from support.errors import note, require, show
from support.options import keys
from support.script import run_script


@dataclass(frozen=True)
class Settings(DataSettings):
    init_from: str | None = None  # use this model's tokenizer
    out_dir: str | None = None  # the folder of the shards; none: the one under data_dir where train.py looks
    arch: str | None = None  # the file that defines init_from, if that is a model of your own
    overwrite: bool = False  # replace other shards in that folder

    without = ("train_on", "seed", "difficulty", "names", "neutral_answer", "augment", "reveal", *ROW_OPTIONS)


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    # train.py's config files are accepted, without the options that don't affect the shards. Its out_dir is a run's
    theirs = {key for schema in (train.Settings, *model_schemas(arguments)) for key in keys(schema)}
    unrelated = (theirs - set(keys(Settings))) | {"out_dir", "overwrite"}
    arguments = arguments.without([key for key in unrelated if not arguments.is_flag(key)])
    arguments.check(__doc__, [Settings])
    s = arguments.build(Settings)
    require(s.kind != "task", f"data={s.data} is generated as it is needed, and has no shards")
    require(s.kind != "shards", f"data={s.data} holds shards already; train.py takes them as they are")
    if s.init_from and s.tokenizer:
        note(f"tokenizer={s.tokenizer}: no effect with init_from, which brings its own")
    tokenizer = open_model(s.init_from).read_tokenizer() if s.init_from else None
    folder = prepare(s, tokenizer, s.out_dir, s.overwrite)
    open_corpus(replace(s, data=str(folder)), None)  # to refuse now what train.py would
    show(str(folder))


if __name__ == "__main__":
    run_script(main)

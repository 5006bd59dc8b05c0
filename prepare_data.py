"""Turn text into token shards.

    python prepare_data.py --data=corpus/ --tokenizer=gpt2 --out_dir=data/corpus
    python prepare_data.py config/ultron_small.py        # ahead of time, the shards that train.py would make

train.py does this by itself when it is given text. An interrupted preparation carries on from its last whole shard.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

from dataclasses import dataclass

import configurator
import train
from support import archs
from support.data import problems, shards
from support.data.preparation import CorpusSettings, prepare
from support.errors import UserError, note, printable, run_script
from support.runs.loading import open_model


@dataclass
class Settings(CorpusSettings):
    out_dir: str | None = None  # the folder of the shards; none: the one under data_dir where train.py looks
    overwrite: bool = False  # replace other shards in that folder


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    base = arguments.given["init_from"].value if "init_from" in arguments.given else None
    # train.py's config files are accepted, without the options that don't affect the shards.
    theirs = {key for schema in (train.Settings, *archs.schemas()) for key in configurator.keys(schema)}
    for key in theirs - set(configurator.keys(CorpusSettings)):
        if key in arguments.given and (key == "init_from" or not arguments.is_flag(key)):
            del arguments.given[key]
    arguments.check(__doc__, [Settings])
    s = arguments.build(Settings)
    if s.data.startswith(problems.PREFIX):
        raise UserError(f"data={s.data} is generated as it is needed, and has no shards")
    if shards.find_shards(s.data):
        raise UserError(f"data={s.data} holds shards already; train.py takes them as they are")
    if base and s.tokenizer:
        note(f"tokenizer={s.tokenizer}: no effect with init_from, which brings its own")
    print(printable(str(prepare(s, open_model(base).read_tokenizer() if base else None, s.out_dir, s.overwrite))))


if __name__ == "__main__":
    run_script(main)

"""Opening data of any kind. A text is tokenized into shards once, and those are found again."""

from pathlib import Path

from configurator import Arguments
from loading.tokenizers import load_tokenizer, read_tokenizer
from model import ModelConfig
from support import folders
from support.data.sequences import Data, Windows
from support.data.settings import PROBLEMS, DataSettings
from support.data.shards import Shards, find_shards, open_shards
from support.data.sources import place_of_shards, sources_of
from support.data.tokenizer import Tokenizer
from support.errors import note, require
from support.files import read_json


def open_data(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None = None) -> Data:
    """`tokenizer` is the model's, if it has been trained before."""
    if s.kind == "chat":
        from extras.chat.examples import open_chats

        return open_chats(s, config, tokenizer)
    if s.kind in PROBLEMS:
        from extras.puzzles.opening import open_puzzles

        return open_puzzles(s, config, tokenizer)
    tokenizer, shards = open_corpus(s, tokenizer, config.vocab_size if tokenizer else None)
    train, val = Windows(shards.train, config.seq_len, ragged=False), Windows(shards.val, config.seq_len, ragged=True)
    return Data(tokenizer, train, val, shards.fingerprint)


def refuse_peeking(config: ModelConfig) -> None:
    """For data whose targets are also inputs."""
    require(config.causal, "causal=False would let each position read its own target, which is the next input")
    require(not config.grid, f"grid={config.grid} is for boards, as of train_on=cells or task:sudoku, and not for text")


def tokenizer_option(s: DataSettings, arguments: Arguments, of_base: Tokenizer | None) -> str | None:
    """A base model, or shards, bring their own tokenizer. That of a config file which came before them gives way."""
    if not s.tokenizer or s.kind in PROBLEMS:
        return s.tokenizer
    folder = find_shards(s.data)
    own, owner = (of_base, "init_from") if of_base else (folder and read_shards(folder)[1], "data")
    if (
        not own
        or s.tokenizer == own.name
        or (s.tokenizer != "char" and load_tokenizer(s.tokenizer).pieces == own.pieces)
    ):
        return s.tokenizer
    arguments.give_way("tokenizer", owner, f"contradicts {owner}, which brings its own ({own.name})")
    return None


def prepare(
    s: DataSettings, tokenizer: Tokenizer | None = None, out_dir: str | None = None, overwrite: bool = False
) -> Path:
    """The folder with the shards for these settings, which are made unless they are there already."""
    if tokenizer is None and s.tokenizer != "char":
        tokenizer = load_tokenizer(s.tokenizer or "gpt2")
    sources = sources_of(s)
    folder, key = place_of_shards(s, sources, tokenizer)
    folder = Path(out_dir).expanduser() if out_dir else folder
    meta = folders.record(folders.current(folder, "shards") / "meta.json")
    if overwrite or meta.get("key") != key:
        from support.data import preparation

        preparation.make(s, sources, tokenizer, folder, key, overwrite)
    elif meta.get("not_used"):
        note("\n  ".join([f"as when {folder} was made:", *meta["not_used"]]))
    return folder


def read_shards(folder: Path) -> tuple[Shards, Tokenizer | None]:
    """Ours or another program's, and their tokenizer if they say which it was."""
    folder = folders.current(folder, "shards")
    meta = read_json(folder / "meta.json") if (folder / "meta.json").exists() else {}
    if "shards" in meta or "format" in meta:
        return open_shards(folder, meta), read_tokenizer(folder / "tokenizer", as_trained=True)
    require(
        meta or not (folder / "tokenizer").is_dir(), f"the shards in {folder} have no meta.json; prepare them again"
    )
    from support.data.foreign_shards import open_foreign

    return open_foreign(folder, meta)


def open_corpus(s: DataSettings, required: Tokenizer | None, vocab_size: int | None = None) -> tuple[Tokenizer, Shards]:
    """The shards that `data` names or makes, and their tokenizer. A trained model's tokenizer is `required`.

    That model has `vocab_size` embeddings.
    """
    folder = find_shards(s.data) or prepare(s, required)
    shards, theirs = read_shards(folder)
    tokenizer = required or theirs or load_tokenizer(s.tokenizer or "gpt2")
    if theirs:
        is_the_same = theirs.fingerprint == tokenizer.fingerprint
        require(is_the_same, f"data={s.data} was made with another tokenizer ({theirs.name}) than that of init_from")
    else:
        from support.data.foreign_shards import check_tokenizer

        check_tokenizer(folder, tokenizer, is_named=bool(s.tokenizer))
    for split in shards.train, shards.val:
        split.check(tokenizer, vocab_size)

    shared = shards.shared_tokens
    if shared is None and not (s.allow_overlap or s.predates_0_4):
        from support.data.overlap import shared_tokens

        # Other programs' shards may be huge, and we keep no record in their folder
        shared = shared_tokens(s, shards.train, shards.val, tokenizer, most=2**28)
    s.refuse_overlap(shared or 0, len(shards.val), tokenizer.chars_per_token)
    return tokenizer, shards

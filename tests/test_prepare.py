import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from helpers import TRANSFORMER, losses, pretrain, prose, shards_in, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from published import byte_level_tokenizer

import prepare_data
from extras.hf.tokenizer import in_hf_format
from support.data import corpus, preparation
from support.data.sequences import Windows, shuffled
from support.errors import UserError

ON_SHARDS = [flag for flag in TRANSFORMER if not flag.startswith(("--tokenizer", "--val_fraction"))]


def prepared(data, *flags, out="shards"):
    prepare_data.main([f"--data={data}", "--tokenizer=bytes", f"--out_dir={out}", *flags])
    return shards_in(Path(out))


def texts(tokens):
    return [part.decode() for part in tokens[:].astype(np.uint8).tobytes().split(b"\xff")]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """Small tokenizers of each kind that we read: through tiktoken, byte-level, and as SentencePiece's are."""
    root = tmp_path_factory.mktemp("vocabularies")
    byte_level_tokenizer().save_pretrained(root / "byte_level")
    backend = byte_level_tokenizer(special=["<|endoftext|>"], eos="<|endoftext|>").backend_tokenizer
    vocab = {token: (i - 1) % backend.get_vocab_size() for token, i in backend.get_vocab().items()}
    (root / "gpt2").mkdir()
    backend.model.save(str(root / "gpt2"))
    (root / "gpt2/vocab.json").write_text(json.dumps(vocab))
    (root / "gpt2/looplab_tokenizer.json").write_text('{"kind": "gpt2"}')
    pieces = ["<s>", "</s>", "▁", "a", "t", "h", "▁t", "▁th", "▁▁", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("▁t", "h"), ("▁", "a"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    n, d = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    backend.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        root / "pieces"
    )
    return root


FRAGMENTS = st.sampled_from([" ", "  ", "\n", "the", " a", "'s", "<|endoftext|>", "</s>", "<|im_end|>", "字，", "😀"])
CHARS = st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff▁")


@pytest.mark.parametrize("kind", ["bytes", "char", "gpt2", "byte_level", "pieces"])
@settings(derandomize=True, deadline=None, max_examples=20)
@given(parts=st.lists(FRAGMENTS | CHARS, min_size=10, max_size=60))
@pytest.mark.slow
def test_text_survives_and_pieces_give_the_ids_of_the_whole(vocabularies, kind, parts):
    text = "a" + "".join(parts)
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "_PIECE", 3)
        patch.setattr(corpus, "_JOB", 5)
        for name, content in {"train.txt": text, "val.txt": "a"}.items():
            (Path(scratch) / name).write_text(content, encoding="utf-8")
        name = kind if kind in ("bytes", "char") else vocabularies / kind
        found = prepared(scratch, f"--tokenizer={name}", "--shard_tokens=20", out=f"{scratch}/.shards")
        tokens = found.train[:].tolist()
    assert tokens.pop(0) == 0 if kind == "pieces" else found.tokenizer.bos is None
    assert tokens == found.tokenizer.encode(text).tolist() and found.tokenizer.decode(tokens) == text
    assert not set(tokens) & found.tokenizer.stop_ids
    assert found.tokenizer.n_bytes[tokens].sum() == len(text.encode()) + (kind == "pieces")
    assert in_hf_format(found.tokenizer).encode(text).tolist() == tokens


def test_a_single_text_gives_its_tail(corpus):
    found, text = prepared(corpus, "--tokenizer=char"), corpus.read_text("utf-8")
    cut = int(0.9 * len(text))
    assert [found.tokenizer.decode(split[:]) for split in (found.train, found.val)] == [text[:cut], text[cut:]]


def test_no_document_is_in_two_splits(monkeypatch):
    documents = [prose(20, seed % 150) for seed in range(400)]
    write_jsonl("rows.jsonl", [*documents, "tiny"])
    found = prepared("rows.jsonl", "--min_chars=5")
    train, val = texts(found.train), texts(found.val)
    assert train == [text for text in documents if text not in val] and 35 <= len(val) <= 45
    assert json.loads(Path("shards/meta.json").read_text())["skipped"]["shorter than min_chars"] == 1
    write_jsonl("val.jsonl", documents[:3])
    assert texts(prepared("rows.jsonl", "--val_data=val.jsonl", out="own").train)[0] == documents[3]
    monkeypatch.setattr("support.data.preparation.MAX_VAL_TOKENS", 500)
    found = prepared("rows.jsonl", "--max_tokens=9000", out="capped")
    assert len(found.train) == 9000 and 300 < len(found.val) <= 500


def test_an_epoch_visits_each_window_once_across_shards(monkeypatch):
    monkeypatch.setattr(corpus, "_JOB", 1)
    write_jsonl("rows.jsonl", [prose(5, seed) for seed in range(60)])
    found = prepared("rows.jsonl", "--shard_tokens=50")
    files = sorted(Path("shards").glob("train_*.bin"))
    tokens, windows = (
        np.concatenate([np.fromfile(file, "<u2") for file in files]),
        Windows(found.train, 7, ragged=False),
    )
    seen = {i: windows[i] for i in (shuffled(position, len(windows), 3) for position in range(len(windows)))}
    assert len(files) > 10 and len(seen) == (len(tokens) - 1) // 7
    assert all(np.array_equal(each[:2], [tokens[7 * i + n :][:7] for n in (0, 1)]) for i, each in seen.items())


def test_an_interrupted_preparation_carries_on_from_its_last_whole_shard(monkeypatch):
    monkeypatch.setattr(corpus, "_JOB", 100)
    write_jsonl("rows.jsonl", [prose(20, seed) for seed in range(99)])
    expected, written = prepared("rows.jsonl", "--shard_tokens=1000", out="calm"), []

    def write(path, arrays, dtype, write=preparation.write_shard):
        written.append(path.name)
        return write(path, arrays if len(written) != 4 else (next(arrays), 1 / 0), dtype)

    monkeypatch.setattr(preparation, "write_shard", write)
    with pytest.raises(ZeroDivisionError):
        prepared("rows.jsonl", "--shard_tokens=1000")
    with pytest.raises(UserError, match="unfinished"):
        pretrain("shards", ON_SHARDS)
    assert prepared("rows.jsonl", "--shard_tokens=1000").fingerprint == expected.fingerprint
    assert written[3:5] == ["train_000003.bin"] * 2


def test_shards_are_reused_until_the_source_changes_and_never_overwritten_unasked(capsys):
    def folder():
        prepare_data.main(["config/quickstart.py", "--data=a.txt"])
        return capsys.readouterr().out.splitlines()[-1]

    Path("a.txt").write_text(prose(99), "utf-8")
    first, before = folder(), prepared("a.txt").fingerprint
    assert folder() == first
    Path("a.txt").write_text(prose(99).replace("loop", "pool"), "utf-8")
    assert folder() != first
    with pytest.raises(UserError, match="overwrite"):
        prepared("a.txt")
    assert shards_in(Path("shards")).fingerprint == before != prepared("a.txt", "--overwrite").fingerprint


def test_a_large_vocabulary_gets_uint32():
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    Path("a.txt").write_text(text[::-1], "utf-8")
    assert prepared("a.txt", "--tokenizer=char").train[:1].tolist() == [69_999]
    assert np.fromfile("shards/train_000000.bin", "<u4")[0] == 69_999


def test_nanogpts_and_llmcs_shards_train_as_they_are(corpus):
    found, expected = prepared(corpus, "--tokenizer=char"), losses(pretrain("shards", ON_SHARDS))
    itos = {i: piece.decode() for i, piece in enumerate(found.tokenizer.pieces[:-1])}
    for folder, header in {"nanogpt": [], "llmc": [20240520, 1, 0] + [0] * 253}.items():
        Path(folder).mkdir()
        Path(folder, "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(itos), "itos": itos}))
        for split in ("train", "val"):
            tokens = getattr(found, split)[:]
            header[2:3] = [len(tokens)] if header else []
            name = f"fineweb_{split}_000001.bin" if header else f"{split}.bin"
            Path(folder, name).write_bytes(np.array(header, "<i4").tobytes() + tokens.tobytes())
        assert losses(pretrain(folder, ON_SHARDS, out=f"run-{folder}")) == expected
    for path, cut in {"shards/train_000000.bin": 2, "llmc/fineweb_val_000001.bin": 2, "nanogpt/train.bin": 1}.items():
        Path(path).write_bytes(Path(path).read_bytes()[:-cut])
        with pytest.raises(UserError, match=f"{path} is truncated"):
            shards_in(Path(path).parent)


def test_meta_pkl_never_runs_code():
    for name in ("train.bin", "val.bin"):
        np.zeros(99, np.uint16).tofile(name)
    Path("meta.pkl").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    with pytest.raises(UserError, match="would run code"):
        shards_in(Path())
    assert not Path("ran").exists()


def test_a_few_long_texts_still_give_the_share_that_was_asked_for():
    Path("texts").mkdir()
    for name, text in {"a": "a " * 30_000, "b": "b " * 40_000, "note": "short"}.items():
        Path(f"texts/{name}.txt").write_text(text)
    found = prepared("texts")
    assert texts(found.val) == [" " + "b " * 7000] and texts(found.train) == [
        "a " * 30_000,
        "b " * 32_999 + "b",
        "short",
    ]


def test_the_folder_of_cached_shards_is_not_taken_for_a_corpus(corpus):
    pretrain(corpus, TRANSFORMER)
    Path("data/mine.txt").write_text("my own text")
    with pytest.raises(UserError, match="where shards are kept"):
        pretrain("data", TRANSFORMER, out="other")

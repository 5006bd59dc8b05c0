"""Whatever a user's data holds is used, counted aloud by name, or refused."""

import bz2
import json
import lzma
import random
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import pretrain, prose, shards_in, write_jsonl
from published import publish
from test_chat import CALL, TOOL, chat_with, turns

from extras.chat import examples
from extras.chat.examples import Chats, Encoder
from extras.chat.rendering import Chat
from loading.data import prepare
from loading.tokenizers import load_tokenizer
from support.data import splits
from support.data.readers import readers_of
from support.data.rows import Columns
from support.data.settings import DataSettings
from support.data.sources import sources_of
from support.errors import UserError

ASKED = turns("Which gate?", "No idea.", "Look again.")
ANSWER = {"role": "assistant", "content": "Gate nine."}
ONLY_THE_ANSWER = (
    "User: Which gate?\n\nAssistant: No idea.<|endoftext|>\n\nUser: Look again.\n\nAssistant:⟦ Gate nine.<|endoftext|>⟧"
)


def read(data, chat=None, train_all=False):
    """Each example with its trained spans marked, and the report."""
    path = data if isinstance(data, str) else str(write_jsonl("rows.jsonl", data))
    s = DataSettings(path, train_on="all" if train_all else "assistant")
    encoder = Encoder(s, chat or Chat(load_tokenizer("bytes")), 9999)
    found = encoder.encode(encoder.read(readers_of(s, sources_of(s), Columns().names())["train"]()))
    shown = [Chats(found).show(i, encoder.chat.tokenizer) for i in range(len(found))]
    return shown, examples._account(encoder, {"train": found, "val": [], "test": []})[0]


def prepared(data, **keys):
    """The text of each split of a corpus."""
    found = shards_in(prepare(DataSettings(str(data), tokenizer="bytes", **keys)))
    return [bytes(split[:].astype(np.uint8)).decode(errors="replace") for split in (found.train, found.val)]


def files(**texts):
    for name, text in texts.items():
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_bytes(text.encode() if isinstance(text, str) else text)
    return "corpus"


def marked(**mark):
    return {"messages": [ASKED[0], ASKED[1] | mark, ASKED[2], ANSWER]}


# Rows


@pytest.mark.parametrize(
    "row",
    [
        marked(train=False),
        marked(Weight="0"),
        marked(loss_mask=0),
        marked(masked=True),
        {"prompt": ASKED, "completion": [ANSWER]},
        {"prompt": json.dumps(ASKED), "completion": "Gate nine."},
        {"prompt": json.dumps(ASKED, sort_keys=True).replace("role", "Role"), "completion": json.dumps(ANSWER)},
        {"prompt": str(np.array(ASKED)), "completion": "Gate nine.", "system": float("nan")},
        {"history": [["Which gate?", "No idea."]], "prompt": "Look again.", "chosen": "Gate nine.", "rejected": "No."},
        {"messages": [*ASKED, ANSWER], "chosen": [*ASKED, ANSWER], "rejected": [*ASKED, ANSWER | {"content": "No."}]},
        {"prompt": repr(ASKED), "chosen": ANSWER, "rejected": "Go away."},
        {"conversations": ASKED, "chosen": ANSWER, "rejected": ANSWER | {"content": "Go away."}},
        {"messages": ASKED, "answer": "Gate nine."},
        {"chosen": [*ASKED, ANSWER], "rejected": [*ASKED, ANSWER | {"content": "Go away."}]},
        {"prompt": ASKED, "chosen": [*ASKED, ANSWER], "rejected": "Go away."},
    ],
)
def test_marked_turns_and_history_are_read_but_not_trained(row):
    shown, report = read([row])
    assert shown == [ONLY_THE_ANSWER]
    assert ("not used: the field `rejected` in 1 rows, first at rows.jsonl, line 1" in report) == ("rejected" in row)


@pytest.mark.parametrize("answer", [json.dumps(turns("a", "b")), '[{"from": "Paris"}] it is', '[{"role": "user"}]'])
def test_an_answer_that_is_json_stays_text(answer):
    row = {"prompt": "Write it.", "completion": answer, "reasoning": "on", "retrieved": [{"text": "a passage " * 20}]}
    assert read([row])[0] == [f"User: Write it.\n\nAssistant:⟦ {answer}<|endoftext|>⟧"]


def test_training_on_all_leaves_out_marked_turns_and_takes_history():
    shown, _ = read([marked(train=False), {"prompt": ASKED, "completion": "Yes."}], train_all=True)
    assert "Assistant:⟧ No idea.<|endoftext|>⟦" in shown[0] and shown[1].count("⟦") == 1


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "False"}, {"kto_tag": False}, {"weight": 0}])
def test_a_row_that_is_marked_as_bad_is_dropped_and_counted(mark):
    shown, report = read(
        [{"prompt": "a", "completion": "good", "label": True}, {"prompt": "a", "completion": "bad"} | mark]
    )
    assert len(shown) == 1 and "good" in shown[0] and "not used" not in report
    assert "dropped 1 rows that are marked as bad, or as not to be trained, first at rows.jsonl, line 2" in report


def test_what_is_not_used_is_named_with_its_count_and_first_place():
    rows = [
        {"messages": turns("a", "b")},
        *({"messages": [turns("c")[0], ANSWER | {"score": 1, "weight": 0.5}], "label": 0},) * 3,
    ]
    for line in ("`score` in 3 turns", "`weight` in 3 turns", "`label` in 3 rows"):
        assert f"not used: the field {line}, first at rows.jsonl, line 2" in read(rows)[1]
    assert "not used" not in read(rows[:1])[1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED[0], ANSWER | {"thinking": "It moved."}]},
        {"messages": [ASKED[0], ANSWER | {"reasoning": "It moved."}]},
        {"messages": turns("Which gate?", [{"type": "thinking", "thinking": "It moved."}, "Gate nine."])},
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Which gate?"}]},
                {"role": "model", "parts": [{"text": "It moved.", "thought": True}, {"text": "Gate nine."}]},
            ]
        },
        {"question": "Which gate?", "reasoning": "It moved.", "answer": "Gate nine."},
    ],
)
def test_thinking_is_trained_under_any_name(row):
    assert "⟦<think>\nIt moved.\n</think>\n\nGate nine.<|im_end|>⟧" in read([row], chat_with("qwen3")[0])[0][0]


def test_tools_are_the_same_under_any_name_and_from_arrow():
    chat, rows = chat_with("qwen2_5")[0], []
    tools = [{"name": name, "parameters": {"properties": {key: {"type": "string"}}}} for name, key in ("fa", "gb")]
    for name, key in ("fa", "gb"):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": name, "arguments": {key: "x"}}]}
        rows.append({"messages": [ASKED[0], call], "tools": tools})
    expected, table = read(rows, chat)[0], pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, "rows.parquet")
    assert "null" not in "".join(expected) and '"properties": {"b"' in expected[0]
    assert read("rows.parquet", chat)[0] == read(table.to_pylist(), chat)[0] == expected
    for name in ("tool_defs", "functions"):
        assert read([{"messages": row["messages"], name: json.dumps(tools)} for row in rows], chat)[0] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", "{0}\n{1}\n"),
        ("rows.json", "[{0},\n{1}]"),
        ("rows.json", '{{"text": "A title", "data": [{{"messages": {0}}}, {{"messages": {1}}}]}}'),
        ("rows.csv", 'messages\n"{2}"\n"{3}"\n'),
    ],
)
def test_other_ways_to_save_two_conversations(name, text):
    both = [turns("a", "b"), turns("c", "d")]
    Path(name).write_text(text.format(*map(json.dumps, both), *map(repr, both)))
    assert read(name)[0] == read([{"messages": messages} for messages in both])[0]


@pytest.mark.parametrize(
    "row", [{"role": "prompter", "text": "a", "parent_id": None}, {"role": "user", "content": "a"}]
)
def test_one_message_a_row_is_refused(row):
    with pytest.raises(UserError, match="line 1: this row is one message. Join"):
        read([row, row])


SYSTEM_ONLY_WHEN_SAMPLING = (
    "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }}"
    "{% endif %}{{ '[' + m.content + ']' }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


def test_what_a_template_leaves_out_is_found_by_looking():
    Path("template.jinja").write_text(SYSTEM_ONLY_WHEN_SAMPLING)
    chat = Chat(load_tokenizer("bytes"), "template.jinja")
    messages = [{"role": "system", "content": "Which gate?"}, ASKED[0] | {"name": "Ada"}, ANSWER]
    report = read([{"messages": turns("a", "b")}, {"messages": messages, "tools": [TOOL]}], chat)[1]
    for what in ("turns of the system whose `content`", "turns of the user whose `name`", "conversations whose tool"):
        assert any(line.startswith(f"  1 {what}") and line.endswith("line 2") for line in report.splitlines()), what
    assert "of the user whose `content`" not in report and "--chat_template" in report


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_template_that_only_escapes_and_trims_is_not_accused(name):
    call = CALL | {"function": {"name": "add", "arguments": {"text": 'é\n"two"\tlines'}}}
    messages = turns(" sum?\n", "", "line\nfeed", "<think>\nhm\n</think>\nIt is 1.")
    messages[1]["tool_calls"], messages[2]["role"] = [call], "tool"
    assert "template" not in read([{"messages": messages, "tools": [TOOL]}], chat_with(name)[0])[1]


# The property


def places(value, path=()):
    """Every object in a row, and every text in those."""
    if isinstance(value, dict):
        yield (*path, "a_new_field")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [(*path, key)] if isinstance(item, str) else places(item, (*path, key))


CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "c1"}]}
SHAPES = [
    {
        "messages": [
            {"role": "system", "content": "s"},
            ASKED[0] | {"name": "n"},
            ANSWER | {"thinking": "t"},
            ASKED[2],
            ANSWER,
        ]
    },
    {"messages": [ASKED[0], CALLING, {"role": "tool", "content": "r", "tool_call_id": "c1"}, ANSWER], "tools": [TOOL]},
    {
        "conversations": [{"from": "human", "value": [{"type": "text", "text": "q"}]}],
        "chosen": ANSWER,
        "rejected": ANSWER,
    },
    {
        "instruction": "i",
        "input": "n",
        "output": "o",
        "response": "r",
        "text": "t",
        "system": "s",
        "history": [["a", "b"]],
    },
    {"prompt": ASKED, "completion": [ANSWER], "system_prompt": "s", "meta": {"source": "m"}},
    {
        "contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}],
        "system": "s",
    },
    {"text": "t", "title": "h"},
]


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "deepseek_r1_distill", "mistral", "gemma"])
@pytest.mark.slow
def test_a_word_in_any_field_is_in_the_tokens_or_its_place_is_named(template):
    chat, draw = chat_with(template)[0], random.Random(template)
    for shape in SHAPES:
        before = read([shape], chat)[1]
        for *path, last in places(json.loads(json.dumps(shape))):
            row, word = json.loads(json.dumps(shape)), "".join(draw.choices("qxzj", k=12))
            parent = row
            for key in path:
                parent = parent[key]
            parent[last] = f"{parent[last]} {word}" if last != "a_new_field" else word
            try:
                shown, said = read([{"prompt": "clean", "completion": "row"}, row], chat)
            except UserError as error:
                assert "line 2" in str(error)
                continue
            names = {f"`{key}`" for key in (*path, last)}
            names |= {"tool definitions"} if "tools" in path else {"thinking"} if last == "thinking" else set()
            names |= {"`content`"} if {last, *path} & {"system", "system_prompt", "text", "value"} else set()
            is_named = any(
                "line 2" in line and any(map(line.__contains__, {*names, "dropped"})) for line in said.splitlines()
            )
            assert word in "".join(shown) or is_named, (path, last, said, before)


def some_files(word):
    rows = json.dumps({"text": f"a row {word}"}).encode()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in ["", f"a line {word}\n", ""] * 3)
    return {
        **dict.fromkeys(["a.txt", "The Test.txt", "test.txt", "valid.txt", "README.md", ".hidden", "test/b.txt"], word),
        **{"c.jsonlines": rows, "d.jsonl.bz2": bz2.compress(rows), "e.txt.xz": lzma.compress(word.encode())},
        **{"f.zip": b"PK\x03\x04" + word.encode(), "g.png": b"\x89PNG" + word.encode(), "0.jsonl": lines},
        "h.jsonl": '{"text": "kept"}\n' + json.dumps({"story": word}),
        "i.jsonl": json.dumps({"text": "kept", "title": word}),
        "j.csv": f"{word}\ntext,id\nkept,1\n",
        "k.csv": f"text,note,note\nkept,{word},\n",
        "l.json": json.dumps({"about": word, "data": [{"text": "kept"}]}),
        "m.json": json.dumps({"text": "a title", "data": [{"text": word}]}),
        "n.tsv": f'id\ttext\n1\t"opens\n2\t{word}\n3\tcloses"\n',
    }


@pytest.mark.parametrize("name", some_files(""))
def test_a_word_in_any_file_is_in_the_tokens_or_its_place_is_named(name, capsys):
    draw = random.Random(name)
    word, harmless = "".join(draw.choices("qxzj", k=12)), some_files("plain")
    beside = draw.sample(sorted(set(harmless) - {"n.tsv", "j.csv", "h.jsonl"}), 3)
    files(**{"book.txt": prose(200)} | {other: harmless[other] for other in beside} | {name: some_files(word)[name]})
    try:
        text = "".join(prepared("corpus"))
    except UserError as error:
        assert name in str(error)
    else:
        assert word in text or name in capsys.readouterr().err


# Folders and files


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("The Test.txt|Train Dreams.txt|Emma.txt", [None, None, None]),
        ("The_Test.txt|Train_Dreams.txt|the-test.txt|Test_Pilot.txt", [None] * 4),
        ("The Test.txt|The Train.txt", [None, None]),
        ("corpus.txt|valid.txt|Test.TXT", [None, "val", "test"]),
        ("wiki.train.raw|wiki.valid.raw|wiki.test.raw.gz", ["train", "val", "test"]),
        ("train.txt|test_hard.txt|The Test.txt", ["train", "test", None]),
        ("corpus.txt|corpus_val.txt", [None, "val"]),
        ("train_data.txt|test_set.txt|data.valid", ["train", "test", "val"]),
        ("My Data train.txt|My Data test.txt", ["train", "test"]),
        ("main.py|test_main.py|Val McDermid.jsonl|The Test.jsonl", [None] * 4),
        ("sums_train.jsonl|test-00000-of-00001-a1b2.parquet", ["train", "test"]),
        ("train/test.txt|test/train.txt|train/test/a.txt", ["train", "test", "train"]),
    ],
)
def test_which_names_stand_for_a_split(names, expected):
    assert list(splits.of_files([Path(name) for name in names.split("|")]).values()) == expected


def test_a_guess_names_its_files_and_can_be_switched_off(capsys):
    files(**{"corpus.txt": "one " * 9, "valid.txt": "two " * 9, "test.txt": "three " * 9})
    assert prepared("corpus") == ["one " * 9, "two " * 9]
    said = capsys.readouterr().err
    assert "1 val: valid.txt" in said and "not used: the test split" in said and "--guess_splits=False" in said
    assert "three" in "".join(prepared("corpus", guess_splits=False))


@pytest.mark.parametrize("name", ["a.jsonl.bz2", "a.JSONL.XZ", "a.jsonlines.zst", "a.ndjson.gz"])
def test_a_compressed_file_reads_like_a_plain_one_and_a_torn_one_is_refused(name):
    content = write_jsonl(Path("plain.jsonl"), [{"text": prose(50, i)} for i in range(9)]).read_bytes()
    with fsspec.open(f"corpus/{name.lower()}", "wb", compression="infer", auto_mkdir=True) as file:
        file.write(content)
    path = Path("corpus", name.lower()).rename(Path("corpus", name))
    assert prepared("corpus") == prepared("plain.jsonl")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{name}.*damaged"):
        prepared("corpus")


def test_rows_beside_a_text_are_counted_and_again_when_the_shards_are_found(capsys):
    files(**{"a.txt": prose(200), "b.jsonl": '{"story": "x"}\n' * 500})
    for _ in range(2):
        prepared("corpus")
        assert (
            "500 documents with no column 'text' (--text_column names another), first at corpus/b"
            in capsys.readouterr().err
        )


def test_a_line_inside_a_quoted_cell_is_never_the_header():
    Path("a.csv").write_text('id,story\n1,"It began.\ntext\nIt ended."\n')
    with pytest.raises(UserError, match="no header"):
        prepared("a.csv")
    Path("b.csv").write_text('text\n"It began.\ntext,body\nIt ended."\nAnother.\n')
    assert sorted(prepared("b.csv")) == ["Another.", "It began.\ntext,body\nIt ended."]


@pytest.mark.parametrize("rows", ['1\t"opens\n2\ttwo\n3\tcloses"\n', '1\t"Hello," she said.\n'])
def test_a_tsv_with_no_quoting_is_refused_with_the_way_out(rows):
    Path("a.tsv").write_text("id\ttext\n" + rows)
    with pytest.raises(UserError, match="line 2: .* save it as JSON lines"):
        prepared("a.tsv")


@pytest.mark.parametrize(
    ("names", "wanted", "expected"),
    [
        ("train_0 train_1 train_2 test", "", {"train": ["train_0", "train_1", "train_2"], "test": ["test"]}),
        ("train_prefs train_sft test_prefs test_sft", "", {"train": ["train_sft"], "test": ["test_sft"]}),
        ("train_gen train validation", "", {"train": ["train"], "val": ["validation"]}),
        ("train_a train_b other", "train_*+other", {"train": ["train_a", "train_b", "other"]}),
        ("train_a train_b", "", "name one as a/b::SPLIT"),
        ("train test", "trian", "there is no split trian"),
    ],
)
def test_which_splits_of_a_dataset_are_read(names, wanted, expected):
    if isinstance(expected, dict):
        assert splits.of_dataset(names.split(), wanted, "a/b") == expected
    else:
        with pytest.raises(UserError, match=expected):
            splits.of_dataset(names.split(), wanted, "a/b")


def test_a_saved_dataset_is_read_and_its_splits_can_be_named(capsys):
    parts = {
        name: datasets.Dataset.from_dict({"text": [f"in {name}"]}) for name in ("train_0", "train_1", "dev", "extra")
    }
    datasets.DatasetDict(parts).save_to_disk("saved")
    assert prepared("saved") == ["in train_0\ufffdin train_1", "in dev"]
    assert "splits dev, extra, train_0" in capsys.readouterr().err
    Path("saved/dataset_dict.json").rename("saved/notes.txt")
    assert prepared("saved")[1] == "in dev" and "no part of the dataset: notes.txt" in capsys.readouterr().err
    assert prepared("saved::extra", val_data="saved/train_1") == ["in extra", "in train_1"]


@pytest.mark.parametrize(("dtype", "top"), [("<u4", 200), ("<u4", 300_000), ("<u2", 50_000), ("<u2", 3)])
def test_shards_with_no_header_are_read_at_their_width(dtype, top):
    tokens = np.random.default_rng(0).integers(top, size=400)
    files(**dict.fromkeys(["train.bin", "val.bin"], tokens.astype(dtype).tobytes()))
    assert shards_in(Path("corpus")).train[:].tolist() == tokens.tolist()


@pytest.mark.slow
def test_gpt2s_ids_are_not_trained_under_another_models_tokenizer():
    publish("llama")
    header = np.array([20240520, 1, 200] + [0] * 253, "<i4").tobytes()
    files(**dict.fromkeys(["a_train_0.bin", "a_val_0.bin"], header + np.arange(200, dtype="<u2").tobytes()))
    with pytest.raises(UserError, match="says that its ids are GPT-2's, but the tokenizer is base"):
        pretrain("corpus", ["--init_from=base", "--seq_len=16", "--max_steps=1"])


def test_a_text_and_the_calls_that_follow_it_are_one_turn():
    calls = [{"name": "add", "arguments": {"a": n}} for n in (1, 2)]
    looking, result = {"role": "assistant", "content": "Let me look."}, {"role": "tool", "content": "3"}
    apart = [ASKED[0], looking, *({"role": "tool_call", "content": json.dumps(call)} for call in calls), result, ANSWER]
    assert read([{"messages": apart}]) == read(
        [{"messages": [ASKED[0], looking | {"tool_calls": calls}, result, ANSWER]}]
    )


def test_a_part_of_the_prompt_beside_turns_is_used_or_refused():
    row = {"messages": [{"role": "user", "content": "Code?"}, ANSWER]}
    assert "Code?\n\nIt is 7." in read([row | {"context": "It is 7."}])[0][0]
    assert read([row | {"prompt": "Code? ", "context": "Code"}])[0] == read([row])[0]
    with pytest.raises(UserError, match="'instruction' is not in the turns"):
        read([row | {"instruction": "Be brief."}])
    with pytest.raises(UserError, match="line 1: 'choices' should be"):
        read([{"question": "Sky?", "options": "A) red B) blue", "answer": "B"}])

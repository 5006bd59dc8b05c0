from pathlib import Path

import pytest
from helpers import execute
from hypothesis import given, settings
from hypothesis import strategies as st

import configurator
import eval as evaluation
import sample
import sft_lora
import train
from loading.classes import choose_arch, classes, new_config, options_for
from support import archs
from support.errors import UserError
from support.options import keys


def parse(argv, schema, doc):
    arguments = configurator.Arguments(argv)
    arguments.check(doc or "a script", [schema])
    return arguments.build(schema)


def test_values_are_read_by_their_keys_type():
    flags = ["--data", "a=b", "--max_steps=1e4", "--compile=false", "--weight-decay=0", "--overwrite", "--min_lr=none"]
    s = parse(flags, train.Settings, "")
    assert (s.data, s.max_steps, s.compile, s.weight_decay, s.overwrite, s.min_lr) == (
        "a=b",
        10000,
        False,
        0.0,
        True,
        None,
    )
    assert parse(["--model=1", "--n_loops=1,2,4"], evaluation.Settings, "").n_loops == (1, 2, 4)
    assert parse(["--model=m", "--prompt=True"], sample.Settings, "").prompt == "True"


def test_later_overrides_earlier_and_the_last_budget_counts():
    Path("a.py").write_text(
        "from math import pi\nimport os.path\n_n = 3\nlr = pi / 1000\nepochs = _n\ndata = 'x'\nseed = 1"
    )
    s = train.read_settings(
        configurator.Arguments(["--max_steps=5", "--seed=2", "a.py", "--data=y", "--max_flops=none"]),
        train.Settings,
        "",
    )
    assert (s.max_steps, s.epochs, s.seed, s.data, s.out_dir) == (None, 3, 1, "y", "runs/a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate = 1", "lerning_rate.* in a.py"),
        ("seed = 1.5", "seed takes"),
        ("\nx = (", "line 2"),
        ("\n1 / 0", "line 2"),
    ],
)
def test_mistakes_in_a_file_are_named(text, message):
    Path("a.py").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(["a.py"], train.Settings, "")


KEYS = sorted({key for schema in (train.Settings, *(classes(arch)[0] for arch in archs.ARCHS)) for key in keys(schema)})
VALUES = st.text(max_size=6) | st.sampled_from(
    ["0", "-1", "1e999", "nan", "1e30", "true", "", "0.5", "1,2", "²", "ultron"]
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(["transformer", "ultron", "looped_qwen"]),
    st.lists(st.tuples(st.sampled_from(KEYS), VALUES), max_size=3),
)
@pytest.mark.slow
def test_any_flags_parse_or_are_refused_cleanly(arch, pairs):
    try:
        arguments = configurator.Arguments(
            ["--data=x", f"--arch={arch}", *(f"--{key}={value}" for key, value in pairs)]
        )
        s = arguments.build(train.Settings)
        arch = choose_arch(arguments, s.arch)
        config, _ = new_config(arch, options_for(arguments, arch, keys(s)), {})
    except UserError as error:
        assert any(key in str(error) for key, _ in pairs)
    else:
        assert s.batch_size > 0 and config.n_heads % config.n_kv_heads == 0


@pytest.mark.parametrize("script", [train, sft_lora, sample, evaluation])
def test_help_gives_every_key_with_its_remark(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        script.main(["--help"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert set(keys(script.Settings)) <= {line[0][2:].partition("=")[0] for line in lines}
    assert all(len(line) > 1 for line in lines)


@pytest.mark.parametrize(
    ("script", "key", "hint"),
    [
        (train, "max_step", "did you mean max_steps?"),
        (train, "dmi", "did you mean dim?"),
        (train, "warmup", "did you mean warmup_steps?"),
        (train, "n_turns", "--help lists the options"),
        (train, "learning_rate", "did you mean lr?"),
    ],
)
def test_an_unknown_key_gets_a_hint_that_fits_or_none(script, key, hint):
    with pytest.raises(UserError) as error:
        script.main([f"--{key}=1"])
    assert key in str(error.value) and hint in str(error.value)


@pytest.mark.slow
def test_a_mistake_is_one_line_and_status_2():
    done = execute("train.py", "config/quickstart.py", "--n_embd=64", status=2)
    assert (done.stdout, done.stderr) == ("", "error: unknown option 'n_embd': did you mean dim?\n")


def test_sft_qwen_reads_its_environment(monkeypatch):
    for name, value in {
        "DATASET_REPO": "a/b",
        "USE_4BIT": "1",
        "LR": "",
        "GRAD_ACCUM": "2",
        "NUM_EPOCHS": "0.5",
    }.items():
        monkeypatch.setenv(name, value)
    s = parse(["config/sft_qwen.py"], sft_lora.Settings, "")
    assert (s.data, s.use_4bit, s.lr, s.batch_size, s.epochs) == ("a/b", True, 5e-5, 8, 0.5)

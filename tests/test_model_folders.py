"""What a published folder holds besides its weights is used, or handed on."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from helpers import assert_close, fine_tune, ids, logits_of, prose, write_jsonl
from published import CHATML, byte_level_tokenizer, publish
from test_chat import CALL, TOOL, turns
from test_published import edit_config

import export
import looplab
from extras.chat.conversations import Conversation
from extras.chat.rendering import Chat
from loading.models import open_model
from loading.tokenizers import read_tokenizer
from support.errors import UserError
from support.gpu import peak_flops

TOKENS = ids(1, 8)
TOOL_USE = "{{ tools | tojson }}" + CHATML.replace("m.content", "m.content + (m.tool_calls or '') | string")


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_a_fine_tune_trains_on_a_named_template_and_its_export_hands_everything_on(capsys):
    publish("llama")
    byte_level_tokenizer(template={"default": CHATML, "tool_use": TOOL_USE}).save_pretrained("base")
    edit_json("base/generation_config.json", do_sample=True, temperature=0.6, top_p=0.9, eos_token_id=[2, 0])
    Path("base/tokenizer.model").write_bytes(b"for other tools")
    calling = [*turns("sum?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    rows = [{"messages": [*turns(f"say {i}", "so"), *calling], "tools": [TOOL]} for i in range(12)]
    run = fine_tune(f"--data={write_jsonl('tools.jsonl', rows)}", "--max_steps=1", "--train_on=all")
    assert "dropped" not in capsys.readouterr().err
    for i, place in enumerate([run, run / "adapter"]):
        export.main([f"--model={place}", f"--out_dir=out{i}"])
        theirs = transformers.GenerationConfig.from_pretrained(f"out{i}")
        assert (theirs.temperature, theirs.top_p, theirs.eos_token_id) == (0.6, 0.9, [0, 2])
        assert transformers.AutoTokenizer.from_pretrained(f"out{i}").chat_template == {
            "default": CHATML,
            "tool_use": TOOL_USE,
        }
        assert Path(f"out{i}/tokenizer.model").read_bytes() == b"for other tools"


def test_another_tools_adapter_keeps_its_bases_stop_tokens_and_can_be_given_another_base():
    publish("llama")
    edit_json("base/generation_config.json", eos_token_id=[2, 0])
    run = fine_tune("--max_steps=1")
    expected = logits_of(run, TOKENS)
    shutil.copytree(run / "adapter", "theirs", ignore=shutil.ignore_patterns("looplab.json", "generation_config.json"))
    assert open_model("theirs").read_tokenizer().stop_ids == {0, 2}
    shutil.copytree("base", "copy")
    edit_config(quantization_config={"quant_method": "bitsandbytes"})
    for place in ("theirs", run, run / "adapter"):
        with pytest.raises(UserError, match="--base names another"):
            logits_of(place, TOKENS)
        assert_close(looplab.load(place, device="cpu", base="copy")[0](TOKENS), expected)


def test_an_export_says_how_much_of_the_update_is_rounded_away(capsys):
    publish("llama").to(torch.bfloat16).save_pretrained("base")
    run = fine_tune("--lr=1e-4")
    base, tuned = (open_model(str(place)).weights() for place in ("base", run))
    export.main([f"--model={run}", "--out_dir=out", "--dtype=bfloat16"])
    rounded = open_model("out").weights()
    error, update = (torch.cat([(tuned[n]() - other[n]()).flatten() for n in base]).norm() for other in (rounded, base))
    printed, said = capsys.readouterr()
    assert error / update > 0.2 and f"{error / update:.1%} of the fine-tune's update; the default, float32" in said
    assert "(accuracy is by token" in printed


def test_added_tokens_beside_gpt2s_files_get_transformers_ids():
    Path("base").mkdir()
    byte_level_tokenizer(special=["<|endoftext|>"], eos="<|endoftext|>").backend_tokenizer.model.save("base")
    size = len(json.loads(Path("base/vocab.json").read_text()))
    Path("base/added_tokens.json").write_text(json.dumps({"[SEP]": size + 1, "looplab": size}))
    text = "the looplab [SEP] halts"
    ours = read_tokenizer(Path("base")).encode(text).tolist()
    assert ours == transformers.GPT2Tokenizer.from_pretrained("base")(text).input_ids and {size, size + 1} < set(ours)


def test_llama_2s_kind_without_legacy_gets_transformers_ids():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator(prose(300).split(), trainer)
    template = "{% for m in messages %}{{ '<s>' + m.content + '</s>' }}{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>", "chat_template": template}
    Path("base").mkdir()
    backend.save("base/tokenizer.json")
    Path("base/tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = read_tokenizer(Path("base")), transformers.AutoTokenizer.from_pretrained("base")
    for text in ("the loop", " the loop"):
        assert ours.encode(text).tolist() == theirs(text, add_special_tokens=False).input_ids
    messages = turns("the loop", "it halts")
    assert Chat(ours).encode(Conversation(messages))[0].tolist() == theirs.apply_chat_template(messages)["input_ids"]


def test_ordinary_models_are_not_refused():
    expected = publish("gpt2")(TOKENS).logits
    edit_config(predict_special_tokens=True)
    assert_close(logits_of("base", TOKENS), expected)
    byte_level_tokenizer(template="{{ strftime_now('%d %B %Y') }}" + CHATML).save_pretrained("base")
    assert Chat(read_tokenizer(Path("base"))).prompt_text(turns("a")).startswith("26 July 2024<|im_start|>")


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_not_taken_for_its_namesake(name, peak):
    assert peak_flops(name) == peak

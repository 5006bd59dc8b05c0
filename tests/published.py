"""Tiny random models of each published family, made and saved by transformers."""

from pathlib import Path

import tokenizers
import torch
import transformers
from helpers import prose, randomize

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
_DEEPSEEK = _LLAMA | {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6}
_DEEPSEEK |= {"v_head_dim": 10, "first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 3}
_DEEPSEEK |= {
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
FAMILIES = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 5}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "deepseek_v2_lite": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None, "rope_parameters": _YARN}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": 12, "topk_method": "group_limited_greedy"}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": 12, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
}


def byte_level_tokenizer(
    special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), eos="<|im_end|>", template=CHATML, **more
):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(300)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=template, **more)


def publish(family, folder="base", **save):
    """Returns transformers' model, which is also in `folder` with a ChatML tokenizer."""
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=304, bos_token_id=0, eos_token_id=2, **settings)
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config)).eval()
    model.save_pretrained(folder, **save)
    byte_level_tokenizer().save_pretrained(folder)
    return model


def reload(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(Path(folder), output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()

"""The measurements that speed.py and flagship.py run in processes of their own: each prints a JSON line last."""

import collections
import contextlib
import functools
import importlib
import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

PROMPT, NEW_TOKENS = "The history of looped language models begins with", 96
BATCH_TOKENS = 64  # new ones for each prompt of a batch


def matmul_peak(dtype: str) -> dict[str, float]:
    import common  # noqa: F401 (puts the repository on the path)

    from support.kernels import matmul

    (a, b), times = torch.randn(2, 1536, 1536).to(getattr(torch, dtype)), []
    while sum(times) < 2:
        start = time.perf_counter()
        matmul(a, b)
        times.append(time.perf_counter() - start)
    return {"flops": 2 * 1536**3 / min(times)}


def write_vocab_size(shards: str) -> dict[str, float]:
    size = {"vocab_size": json.loads(Path(shards, "meta.json").read_text())["vocab_size"]}
    Path(shards, "meta.pkl").write_bytes(pickle.dumps(size))
    return size


@torch.no_grad()
def nanogpt_loss(checkout: str, out: str, shards: str) -> dict[str, float]:
    """Over the whole validation split, in the windows that we are scored on."""
    sys.path.insert(0, checkout)
    from model import GPT, GPTConfig

    saved = torch.load(Path(out, "ckpt.pt"), weights_only=True)
    model = GPT(GPTConfig(**saved["model_args"])).eval()
    model.load_state_dict(saved["model"])
    tokens, size = (
        torch.from_numpy(np.fromfile(Path(shards, "val.bin"), np.uint16).astype(int)),
        model.config.block_size,
    )
    windows = zip(tokens[:-1].split(size), tokens[1:].split(size), strict=True)
    return {"val_loss": sum(model(x[None], y[None])[1].item() * len(y) for x, y in windows) / (len(tokens) - 1)}


def parcae(checkout: str, seed: str) -> dict[str, float]:
    """Its own model and sampler of depths, with the AdamW and clipping that our side has."""
    sys.path.insert(0, checkout)
    import parcae_lm

    shape = {"n_embd": 256, "recurrent_embedding_dimension": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    shape |= {"intermediate_size": 1024, "recurrent_intermediation_embedding_dimension": 1024}
    model = parcae_lm.create_model("parcae-small-140m", vocab_size=256, block_size=256, **shape).train()
    optimizer, ends = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
    for step in range(6):
        model.step, tokens = 6 * int(seed) + step, torch.randint(256, (16, 257))
        model(tokens[:, :-1], labels=tokens[:, 1:].contiguous())["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return {"tokens": 5 * 16 * 256, "seconds": ends[-1] - ends[0]}


def trl(name: str, rows: str, out: str, changes: str, seed: str) -> dict[str, float]:
    import datasets
    import peft
    from trl import SFTConfig, SFTTrainer

    pairs = [json.loads(line) for line in Path(rows).read_text("utf-8").split("\n")]
    turns = [
        {
            "prompt": [{"role": "user", "content": p["prompt"]}],
            "completion": [{"role": "assistant", "content": p["response"]}],
        }
        for p in pairs
    ]
    job = {"num_train_epochs": 1, "max_length": 1024, "seed": int(seed), "save_strategy": "no", "report_to": []}
    job |= {"bf16": False, "use_cpu": True, "model_init_kwargs": {"dtype": torch.float32}}
    fastest = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "gradient_checkpointing": False}
    settings = SFTConfig(out, **job | fastest | json.loads(changes))
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(name, settings, train_dataset=datasets.Dataset.from_list(turns), peft_config=lora)
    seconds = trainer.train().metrics["train_runtime"]
    return {"tokens": sum(len(row["input_ids"]) for row in trainer.train_dataset), "seconds": seconds}


def _second_call(decode) -> dict[str, float]:
    decode(4)
    start = time.perf_counter()
    decode(NEW_TOKENS)
    return {"tokens": NEW_TOKENS, "seconds": time.perf_counter() - start}


def our_decoding(name: str, dtype: str, checkout: str, seed: str) -> dict[str, float]:
    """Through the documented names, which every release has."""
    sys.path.insert(0, checkout)
    import looplab

    model, tokenizer = looplab.load(name, "cpu", dtype)
    type(tokenizer).stop_ids, type(tokenizer).expects_chat = set(), False
    return _second_call(lambda n: looplab.generate(model, tokenizer, PROMPT, n))


def looped_decoding(act_threshold: str, checkout: str, seed: str) -> dict[str, float]:
    sys.path.insert(0, checkout)
    import looplab
    from support.data.tokenizer import OURS, ByteTokenizer
    from ultron import Ultron, UltronConfig

    torch.set_num_threads(1)
    layers = {"prelude_layers": 1, "recurrent_layers": 1, "coda_layers": 1}
    model = Ultron(UltronConfig(dim=128, n_heads=4, n_kv_heads=2, act_threshold=float(act_threshold), **layers)).eval()
    tokenizer = ByteTokenizer({OURS: b""})
    tokenizer.eos = None  # so that no sample ends early
    tries = [_second_call(lambda n: looplab.generate(model, tokenizer, "a", n)) for _ in range(10)]
    return min(tries, key=lambda figures: figures["seconds"])


def launches(checkout: str, warm: str, *flags: str) -> dict[str, float]:
    """The kernels in a compiled update of the first of 8 ranks, which gets the deepest sequence. The rest are faked."""
    sys.path.insert(0, checkout)
    os.environ |= {"RANK": "0", "WORLD_SIZE": "8"}
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import train
    from support.hardware import World

    importlib.import_module("torch._inductor.config").cpp.enable_kernel_profile = True
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    World.connected = lambda _: contextlib.nullcontext()
    update, counts, loops = train.update, [], []

    def counted(s, module, draws, *others):
        step, progress = functools.partial(update, s, module, draws, *others), others[-1]
        if progress.step == 0:
            module.register_comm_hook(None, noop_hook)
        if progress.step < int(warm):
            return step()
        loops.append(max(draw.depth for draw in draws))
        with torch.autograd.profiler.profile() as profile:
            metrics = step()
        counts.append(collections.Counter(_kernels(profile.kineto_results.experimental_event_tree())))
        return metrics

    train.update = counted
    train.main(list(flags))
    total = sum(counts, collections.Counter())
    fused = sum(n for name, n in total.items() if "cpp_fused" in name)
    print({name: n / len(counts) for name, n in total.most_common() if "cpp_fused" not in name})
    return {"kernels": total.total() / len(counts), "fused": fused / len(counts), "loops": sum(loops) / len(loops)}


def _kernels(events) -> Iterator[str]:
    """The compiler's fused kernels, and the outermost ATen calls that do more than allocate or make a view."""
    for event in events:
        if "cpp_fused" in event.name or (event.name.startswith("aten::") and _computes(event)):
            yield event.name
        else:
            yield from _kernels(event.children)


def _computes(event) -> bool:
    name = event.name.removeprefix("aten::")
    if name.startswith(("empty", "new_empty", "resize", "_unsafe_view", "result_type", "detach")):
        return False
    operator = getattr(torch.ops.aten, name)
    may_be_a_view = any(getattr(operator, overload).is_view for overload in operator.overloads())
    return not may_be_a_view or any(map(_computes, event.children))  # `to` and `reshape` copy only sometimes


def _unequal_prompts(text: str) -> list[str]:
    """32 passages of 3 to 65 words."""
    words = Path(text).read_text("utf-8").split()
    return [" ".join(words[1000 * i : 1000 * i + 3 + 2 * i]) for i in range(32)]


def our_batch(name: str, text: str, at_once: str, seed: str) -> dict[str, float]:
    import common  # noqa: F401

    import looplab
    from support.generate import Decoding, generate

    model, tokenizer = looplab.load(name, "cpu", "float32")
    prompts, size = [tokenizer.prompt(prompt) for prompt in _unequal_prompts(text)], int(at_once)
    list(generate(model, prompts[:1], Decoding(4)))
    start = time.perf_counter()
    for first in range(0, len(prompts), size):
        list(generate(model, prompts[first : first + size], Decoding(BATCH_TOKENS)))
    return {"tokens": len(prompts) * BATCH_TOKENS, "seconds": time.perf_counter() - start}


def their_batch(name: str, text: str, seed: str) -> dict[str, float]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(name), _unequal_prompts(text)
    model.generate(**tokenizer(prompts[:1], return_tensors="pt"), max_new_tokens=4)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    start = time.perf_counter()
    model.generate(**inputs, max_new_tokens=BATCH_TOKENS, min_new_tokens=BATCH_TOKENS, do_sample=False)
    return {"tokens": len(prompts) * BATCH_TOKENS, "seconds": time.perf_counter() - start}


def their_decoding(name: str, seed: str) -> dict[str, float]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    return _second_call(lambda n: model.generate(**inputs, max_new_tokens=n, min_new_tokens=n, do_sample=False))


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

"""The CUDA paths against the CPU's. `make gpu-check` runs these; they are skipped where there is no GPU."""

import copy

import pytest
import torch
from helpers import (
    MODELS,
    TRANSFORMER,
    ULTRON_MOE,
    assert_close,
    batch_of,
    execute,
    gradients,
    ids,
    losses,
    pretrain,
    tiny,
    write_jsonl,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import sample
import sft_lora
import train
from model import Batch, KVCache
from support import whole_loop
from support.hardware import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
CUDA = ["--device=cuda", "--dtype=auto"]
ONE_DEPTH = [*ULTRON_MOE, "--depth_per=update"]


@pytest.fixture(autouse=True)
def as_the_scripts_set_it_up():
    World.detect("cuda")


def to_cuda(batch):
    return Batch(*(part.cuda() if torch.is_tensor(part) else part for part in vars(batch).values()))


def mismatch(actual, expected):
    actual, expected = (
        torch.cat([grad.flatten().cpu() for grad in result[1].values()]) for result in (actual, expected)
    )
    return (actual - expected).norm() / expected.norm()


def smooth(name):
    """A model that rounding does not send to other experts or to another depth."""
    model = tiny(name, sliding_window=8) if name == "windowed" else tiny(name)
    for key, tensor in model.state_dict().items():
        if key.endswith("selection_bias"):
            tensor.copy_(torch.tensor([2.0, -2, 2, -2]))
        elif key == "halting.w" or key.endswith("proj.weight"):
            tensor.mul_(0 if key == "halting.w" else 0.5)
    return model


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_equal_the_cpus_through_fused_kernels(name, dtype, packed):
    torch.set_float32_matmul_precision("highest")
    model = smooth(name)
    batch = batch_of(ids(3, 25), model.draw_depths(3, torch.Generator().manual_seed(3)))
    if packed:
        batch = Batch(
            batch.tokens.reshape(1, -1),
            batch.targets,
            [model.config.n_loops],
            cu_seqlens=torch.tensor([0, 9, 50, 72], dtype=torch.int32),
        )
    expected = gradients(model, batch)
    with sdpa_kernel(FUSED), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        actual = gradients(model.cuda(), to_cuda(batch))
    assert mismatch(actual, expected) < {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}[dtype]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(name):
    torch.set_float32_matmul_precision("highest")
    model, tokens, cache = tiny(name).eval().cuda(), ids(2, 16).cuda(), KVCache()
    parts = [model.logits(part, cache=cache)[0] for part in tokens.split([5, 3] + [1] * 8, dim=1)]
    assert_close(torch.cat(parts, dim=1), model.logits(tokens)[0], 1e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_compiled_and_checkpointed_equals_eager(packed):
    model = smooth("windowed" if packed else "experts").cuda()
    batch = to_cuda(batch_of(ids(4, 25), [4, 2, 3, 1]))
    if packed:
        batch = to_cuda(
            Batch(batch.tokens.reshape(1, -1), batch.targets, [1], cu_seqlens=torch.tensor([0, 9, 96]).int())
        )
    eager = copy.deepcopy(model)
    train.compile_model(model, use_fsdp=True)
    for block in model.blocks():
        block.checkpointed = True
    with torch.autocast("cuda", torch.bfloat16):
        assert mismatch(gradients(model, batch), gradients(eager, batch)) < 0.1


def test_a_whole_loop_in_one_call_equals_eager():
    model = smooth("experts").cuda()
    eager, batch = copy.deepcopy(model), to_cuda(batch_of(ids(4, 25), [3] * 4))
    model.compile_step = whole_loop.step_compiler(model, torch.compile(whole_loop.one_loop))
    with torch.autocast("cuda", torch.bfloat16):
        actual = gradients(model, batch)
        assert mismatch(actual, gradients(eager, batch)) < 0.1
    assert actual[1]["core.0.mlp.down_weight"][[1, 3]].eq(0).all()  # `smooth` leaves these experts idle


@pytest.mark.parametrize("settings", [TRANSFORMER, [*TRANSFORMER, "--dtype=float16"], ULTRON_MOE, ONE_DEPTH])
def test_an_update_never_waits_for_the_gpu(settings, corpus, monkeypatch):
    def strict(*arguments, update=train.update):
        torch.cuda.set_sync_debug_mode("error" if arguments[-1].step else "default")
        try:
            return update(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(train, "update", strict)
    loss = losses(pretrain(corpus, settings, *CUDA, *settings[len(TRANSFORMER) :], "--max_steps=30", "--micro_batch=2"))
    assert loss[-1] < loss[0] - 1


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_nccl_trains_and_the_cpu_resumes(parallel, corpus):
    ranks = min(torch.cuda.device_count(), 2)
    flags = [*ULTRON_MOE, "--eval_interval=2"]
    execute(
        "train.py", *flags, f"--data={corpus}", "--device=cuda", f"--parallel={parallel}", "--out_dir=gpu", ranks=ranks
    )
    assert losses("gpu") == pytest.approx(losses(pretrain(corpus, flags)), abs=0.02)
    assert len(losses(pretrain(corpus, flags, "--max_steps=8", out="gpu"))) == 8


@pytest.mark.parametrize("flags", [[], ["--use_4bit=True", "--gradient_checkpointing=True"], ["--dtype=float16"]])
def test_fine_tuning_and_chat(flags, corpus, capsys):
    pretrain(corpus, TRANSFORMER, *CUDA, "--seq_len=64")
    write_jsonl("rows.jsonl", [{"prompt": f"say {i}", "response": "the loop"} for i in range(40)])
    sft_lora.main(["--init_from=run", "--data=rows.jsonl", "--max_steps=30", "--lr=1e-2", "--out_dir=tuned", *flags])
    assert losses("tuned", "val_loss")[-1] < losses("tuned", "base_val_loss")[-1] - 0.1
    sample.main(["--model=tuned", "--chat", "--prompt=say 1", "--max_new_tokens=8"])
    assert "tokens/s" in capsys.readouterr().err

"""The CUDA paths against the CPU's. `make gpu-check` runs these. Other commands hide the GPU, and skip them."""

import copy

import pytest
import torch
from helpers import (
    MODELS,
    TRANSFORMER,
    ULTRON,
    ULTRON_MOE,
    above,
    assert_close,
    batch_of,
    errors_of_compiling,
    execute,
    flagship,
    gradients,
    ids,
    losses,
    pretrain,
    tiny,
    write_jsonl,
)
from test_recipes import HARD, RECIPES
from torch.nn.attention import SDPBackend, sdpa_kernel

import looplab
import sample
import sft_lora
import train
from model import Batch, KVCache
from support.hardware import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make gpu-check`")
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
CUDA = ["--device=cuda", "--dtype=auto"]
ONE_DEPTH = [*ULTRON_MOE, "--depth_per=update"]


@pytest.fixture(autouse=True)
def as_the_scripts_set_it_up():
    World.detect("cuda")


def usual_dtype():
    """bfloat16, or float16 on a GPU before Ampere, such as a T4."""
    return World.detect("cuda", training=True).dtype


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
    if dtype == torch.bfloat16 and usual_dtype() != dtype:
        pytest.skip("this GPU has no fused attention in bfloat16")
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
    with sdpa_kernel(FUSED):
        actual = gradients(model.cuda(), to_cuda(batch), dtype=dtype)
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
    assert mismatch(*(gradients(each, batch, dtype=usual_dtype()) for each in (model, eager))) < 0.1


def test_every_compiled_gradient_of_the_flagship_at_its_real_shape(fresh_compiler):
    """The compiler has other kernels for large tensors, so no smaller model can stand for this one."""
    model, batch = flagship().cuda(), to_cuda(batch_of(ids(8, 1025, vocab=50_257), [3] * 8))
    for use_fsdp in (False, True):  # a loop as one call, and block by block; in turn, so that a small GPU has room
        errors = errors_of_compiling(model, batch, usual_dtype(), use_fsdp)
        assert not above(0.1, errors)  # in bfloat16 on a CPU, rounding gives about 0.02
        torch.cuda.empty_cache()
    assert fresh_compiler["stats"]["unique_graphs"] and not fresh_compiler["graph_break"]


def test_compiled_experts_that_are_idle_get_zero_gradients(fresh_compiler):
    model = smooth("experts").cuda()
    train.compile_model(model, use_fsdp=False)
    _, actual = gradients(model, to_cuda(batch_of(ids(4, 25), [3] * 4)), dtype=usual_dtype())
    by_expert = actual["core.0.mlp.down_weight"].flatten(1).abs().sum(1)
    assert (by_expert == 0).tolist() == [False, True, False, True]  # `smooth` leaves two of them idle


@pytest.mark.parametrize("settings", [TRANSFORMER, [*TRANSFORMER, "--dtype=float16"], ULTRON_MOE, ONE_DEPTH])
def test_the_forward_and_backward_passes_never_wait_for_the_gpu(settings, corpus, monkeypatch):
    if "--n_experts=4" in settings and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("without a grouped matmul, the experts wait once in each block")

    calls = []

    def strict(*arguments, forward_and_backward=train.forward_and_backward):
        torch.cuda.set_sync_debug_mode("error" if calls else "default")
        calls.append(None)
        try:
            return forward_and_backward(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(train, "forward_and_backward", strict)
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


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("few_validation_problems")
def test_the_recipes_train_and_read_a_board(name):
    train.main([*RECIPES[name], *CUDA, "--out_dir=run"])
    model, tokenizer = looplab.load("run")
    logits = model(tokenizer.encode(tokenizer.as_read(HARD, model.config)), n_loops=9)
    assert logits.is_cuda and logits.isfinite().all()


def test_the_jacobian_of_a_loop(corpus):
    run, jacobians = pretrain(corpus, ULTRON, "--act_threshold=0"), []
    for device in ("cpu", "cuda"):
        model, tokenizer = looplab.load(run, device)
        tokens = tokenizer.prompt("the")
        jacobians.append(torch.func.jacrev(model.step)(model.trace(tokens, 2).states[-1], tokens, 2).cpu())
    expected, actual = jacobians
    assert (actual - expected).norm() < 0.005 * expected.norm()  # the core's share of it is about 0.02

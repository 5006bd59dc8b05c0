"""Several ranks over gloo. Starting them is slow, so each launch does several runs."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    BOARD,
    FINE_TUNE,
    TASK,
    ULTRON_MOE,
    chat_rows,
    command,
    execute,
    logits_of,
    losses,
    pretrain,
    saved_steps,
    summary,
    write_jsonl,
)
from published import publish

import sft_lora
import train
from support import checkpoint

IDLE = [
    *ULTRON_MOE,
    "--n_experts=24",
    "--n_experts_per_tok=1",
    "--micro_batch=2",
    "--max_steps=9",
    "--eval_interval=5",
]


def assert_same_losses(run, reference):
    for key in ("loss", "val_loss", "mean_depth", "tokens"):
        assert losses(run, key) == pytest.approx(losses(reference, key), abs=1e-4), (run, key)
    for key in {"val_loss", "val_bpb", "val_exact_match", "test_loss"} & set(summary(reference)):
        assert summary(run)[key] == pytest.approx(summary(reference)[key], abs=1e-4)


def on_ranks(ranks, runs):
    Path("runs.json").write_text(json.dumps(runs))
    return execute("tests/on_ranks.py", ranks=ranks).stdout


def test_two_ranks_learn_what_one_does(corpus):
    execute("train.py", *ULTRON_MOE, f"--data={corpus}", "--micro_batch=2", "--out_dir=two", ranks=2)
    assert_same_losses("two", pretrain(corpus, ULTRON_MOE))


@pytest.mark.slow
def test_ranks_and_sharding_change_nothing(corpus, few_validation_problems):
    import peft

    publish("qwen3")
    deepseek = publish("deepseek_v3", "deepseek")
    tuned = [*FINE_TUNE, f"--data={write_jsonl('rows.jsonl', chat_rows(30))}", "--lora_dropout=0"]
    continued = [
        f"--data={corpus}",
        "--seq_len=16",
        "--batch_size=3",
        "--max_steps=3",
        "--dtype=float32",
        "--device=cpu",
    ]
    continued += ["--init_from=base", "--log_interval=1", "--val_fraction=0.02"]
    experiments = {
        "ultron": ("train", [*IDLE, f"--data={corpus}"]),
        "truncated": (
            "train",
            [*IDLE, f"--data={corpus}", "--act_threshold=0", "--backprop_loops=2", "--gradient_checkpointing"],
        ),
        "task": (
            "train",
            [*TASK, "--data=task:s3", "--n_experts=4", "--micro_batch=2", "--difficulty=2..4", "--n_loops=4"],
        ),
        "repeated": (
            "train",
            [*continued, "--loop_layers=1:", "--between_loops=damped", "--depth_sampling=poisson", "--loops_from=1"],
        ),
        "one_depth": (
            "train",
            [*IDLE, f"--data={corpus}", "--depth_per=update", "--act_threshold=0.3", "--max_steps=5"],
        ),
        "cut_off": ("train", [*continued, "--loop_layers=1:", "--depth_sampling=poisson", "--backprop_loops=1"]),
        "every_loop": ("train", [*IDLE, f"--data={corpus}", "--loop_loss=every", "--max_steps=3"]),
        "every_pass": ("train", [*continued, "--loop_layers=:1", "--depth_sampling=poisson", "--loop_loss=every"]),
        "boards": ("train", [*BOARD, "--difficulty=9", "--micro_batch=2", "--depth_sampling=poisson", "--reveal=0.5"]),
        "dense": ("train", [*continued, "--optimizer=muon"]),
        "looped": ("train", [*continued, "--arch=looped_qwen", "--lr=1e-2"]),
        "lora": ("sft_lora", tuned),
        "lora_deepseek": ("sft_lora", [*tuned, "--init_from=deepseek"]),
    }
    experiments["truncated"][1].remove("--ponder_cost=0.01")
    runs = []
    for name, (script, flags) in experiments.items():
        {"train": train, "sft_lora": sft_lora}[script].main([*flags, f"--out_dir={name}"])
        runs += [(script, [*flags, f"--parallel={kind}", f"--out_dir={name}-{kind}"], None) for kind in ("ddp", "fsdp")]
    moving = [*experiments["ultron"][1], "--out_dir=moving"]
    auto = [*experiments["ultron"][1], "--micro_batch=auto", "--gradient_checkpointing=auto", "--out_dir=auto"]
    said = on_ranks(2, [*runs, ("train", auto, None), ("train", moving, 3)])
    assert "micro_batch=3, gradient_checkpointing=False" in said
    assert saved_steps(Path("moving")) == [3]  # one rank had the signal, and both saved and left
    on_ranks(3, [("train", [*moving, "--parallel=fsdp"], 6), ("train", moving, None)])

    assert any(0 in row[0] for row in losses("ultron", "expert_load"))
    assert_same_losses("moving", "ultron")
    assert_same_losses("auto", "ultron")
    for name in experiments:
        for kind in ("ddp", "fsdp"):
            assert_same_losses(f"{name}-{kind}", name)
        for rank in (0, 1):
            held = [json.loads(Path(f"{name}-{kind}/held{rank}.json").read_text()) for kind in ("ddp", "fsdp")]
            assert all(0.45 < held[1][key] / held[0][key] < 0.55 for key in ("parameters", "state"))
    with checkpoint.folder_of(Path("lora-fsdp"), 4).joinpath("model.pt").open("rb") as file:
        assert b"DTensor" not in file.read()
    with torch.no_grad():
        tokens, run = torch.arange(40).view(2, 20), Path("lora_deepseek-fsdp")
        before, ours = deepseek(tokens).logits, logits_of(run, tokens)
        theirs = peft.PeftModel.from_pretrained(deepseek, run / "adapter")(tokens).logits
    assert (ours - before).abs().max() > 0.01 and (theirs - ours).abs().max() < 1e-4


@pytest.mark.slow
def test_two_nodes_train_one_model_and_outlive_a_killed_rank(corpus):
    flags = [*IDLE, f"--data={corpus}", "--save_interval=2", "--max_steps=16"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "--nnodes=2",
        "--max-restarts=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    with open("log", "w") as log:
        line = command("train.py", *flags, "--out_dir=nodes", "--overwrite", ranks=1, launcher=launcher)
        nodes = [
            subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
            for _ in range(2)
        ]
    try:
        while len(losses("nodes")) < 5 and nodes[1].poll() is None:
            time.sleep(0.02)
        worker = subprocess.run(["pgrep", "-P", str(nodes[1].pid)], capture_output=True, text=True).stdout.split()[0]
        os.kill(int(worker), signal.SIGKILL)
        assert [node.wait(120) for node in nodes] == [0, 0], Path("log").read_text()
    finally:
        for node in nodes:
            node.terminate()
    assert "resuming from step" in Path("log").read_text()
    assert_same_losses("nodes", pretrain(corpus, flags))

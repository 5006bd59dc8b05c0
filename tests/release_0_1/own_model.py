"""A user's program, written against release 0.1.0. Never edit it to make a test pass."""

from dataclasses import dataclass

import torch
from support.loading import open_model

import train
from model import (
    Attention,
    Batch,
    Block,
    Hidden,
    LanguageModel,
    ModelConfig,
    Positions,
    attend,
    linear,
    require,
    rotate,
    slot,
    token_flops,
)
from support import archs, checkpoint
from support.batches import Layout, Windows
from support.evaluate import evaluate
from support.generate import generate
from support.hardware import World


@dataclass
class EchoConfig(ModelConfig):
    n_loops: int = 3  # times that the block is run
    echo: float = 0.5  # share of the first loop's values in those of later loops

    def __post_init__(self):
        super().__post_init__()
        require(0 <= self.echo <= 1, "echo must be between 0 and 1")


class EchoAttention(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.echo = config.echo

    def mix(self, q, kv, pos, cache, earlier):
        cos, sin, bounds = pos
        q = rotate(rotate(q, Positions(cos, -sin, bounds)), pos)
        k, v = kv
        if earlier is not None:
            v = torch.lerp(v, earlier[0], self.echo)
        keys, values = (k, v) if cache is None else cache.extend((k, v))
        return attend(q, keys, values, bounds=bounds), (v,)


class Echo(LanguageModel):
    def __init__(self, config: EchoConfig):
        super().__init__(config)
        self.loop = Block(config, EchoAttention(config))
        self.step = linear(config.dim, config.dim)

    def hidden(self, x, pos, depths, cache):
        h, first = x, None
        for t in range(depths[0]):
            h, values, _ = self.loop(h + self.step(x), pos, slot(cache, self.loop, t), first)
            first = first or values
        return Hidden(h, torch.full(h.shape[:2], depths[0], device=h.device))

    def flops(self, context, depth, backward):
        return depth * token_flops(self.loop, context, backward)

    def after_update(self, tally):
        return {"step_norm": self.step.weight.norm()}


def main(data, out_dir):
    """Train the model, open it again, and use it in each of the ways that the release offered."""
    archs.ARCHS["echo"] = archs._from_file(__name__, "Echo")
    flags = ["--arch=echo", "--echo=0.25", "--dim=16", "--n_heads=2", "--seq_len=16", "--tokenizer=bytes"]
    flags += ["--batch_size=4", "--max_steps=6", "--lr=1e-2", "--device=cpu", "--dtype=float32"]
    train.main([*flags, f"--data={data}", f"--out_dir={out_dir}"])

    world, stored = World.detect("cpu"), open_model(str(out_dir))
    model, tokenizer = stored.load(world), stored.read_tokenizer()
    ids = tokenizer.encode("the loop runs again until it halts")
    tokens = torch.tensor([ids.tolist()])
    x, pos = model.embed(tokens, torch.arange(len(ids)), None)
    states, depth, penalty, tally = model.hidden(x, pos, [2], None)
    assert penalty is None and tally is None and depth.max() == 2
    with torch.no_grad():
        summed = model(batch=Batch(tokens[:, :-1], tokens[0, 1:]))
    return {
        "step": checkpoint.latest(out_dir)[1]["progress"]["step"],
        "states": states.square().mean().item(),
        "logit": model.logits(tokens, 5)[0][0, -1, 32].item(),
        "summed_loss": summed["loss"].item(),
        "loss": evaluate(model, tokenizer, Windows(ids, 8, True), Layout(world, 2, 8))["loss"],
        "greedy": sum(new for (new,), _ in generate(model, tokens, 8, temperature=0)),
    }

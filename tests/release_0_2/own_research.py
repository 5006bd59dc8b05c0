"""A user's program, written against release 0.2. Never edit it to make a test pass."""

from dataclasses import dataclass
from random import Random

import torch

import looplab
import tasks
import train
from looped_qwen import LoopAttention, LoopedQwen, LoopedQwenConfig
from model import (
    Attention,
    Batch,
    Block,
    DepthSampling,
    Hidden,
    KVCache,
    LanguageModel,
    ModelConfig,
    Recurrence,
    Transformer,
    TransformerConfig,
    attend,
    run_blocks,
    run_loops,
    slot,
    token_flops,
)
from support import archs, kernels
from support.generate import generate
from ultron import CoreAttention, Ultron, UltronConfig


@dataclass
class FadingConfig(ModelConfig):
    n_loops: int = 3  # times that the block is run, on average
    depth_sampling: DepthSampling = "poisson"  # how a sequence draws its loops
    min_loops: int = 1  # the least depth
    depth_slack: int = 2  # with depth_sampling=difficulty
    backprop_loops: int = 0  # that carry gradient
    sharpness: float = 2.0  # of the attention


class SharpAttention(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.sharpness = config.sharpness

    def mix(self, q, kv, pos, cache, earlier):
        k, v = kv if cache is None else cache.extend(kv, self.window)
        return attend(self.sharpness * q, k, v, self.window, pos.bounds), (k, v)


class Fading(LanguageModel):
    """The input fades with the loops, and the last loop halves the state."""

    def __init__(self, config: FadingConfig):
        super().__init__(config)
        self.block = Block(config, SharpAttention(config))

    def recurrence(self, x, pos, cache):
        def step(state, loop):
            h, e, real = state
            h = self.block(h + e / (1 + loop.done[:, None, None]), pos, slot(cache, self.block, loop.t)).stream
            return torch.where(loop.last[:, None, None], h / 2 + 0.1, h), e, real

        def finish(state):
            return Hidden(state[0], tally=state[2].sum().float())

        return Recurrence((x, x, pos.real(x)), step, finish)

    def after_update(self, tally):
        return {"real_tokens": tally}

    def flops(self, context, depth, backward):
        return depth * token_flops(self.block, context, backward)


def parity(length: int, rng: Random) -> tasks.Problem:
    bits = rng.choices([0, 1], k=length)
    so_far = [sum(bits[: i + 1]) % 2 for i in range(length)]
    return tasks.Problem("".join(map(str, bits)), "".join(map(str, so_far)), answer_length=1)


class Twice(Transformer):
    def recurrence(self, x, pos, cache):
        return Recurrence(x, lambda h, loop: run_blocks(self.layers, h, pos, cache, loop.t), Hidden)


class OwnLoop(Transformer):
    def hidden(self, x, pos, depths, cache):
        one_pass = super().hidden
        return Hidden(run_loops(lambda h, loop: one_pass(h, pos, depths, None).states, x, depths))


class DampedCoreAttention(CoreAttention):
    def mix(self, q, kv, pos, cache, earlier):
        out, kv = super().mix(q, kv, pos, cache, earlier)
        assert kv[0].size(2) == q.size(2)
        return out / 2, kv


class ShrunkUltron(Ultron):
    def __init__(self, config):
        super().__init__(config)
        self.core[0].self_attn = DampedCoreAttention(config)

    def recurrence(self, x, pos, cache):
        start, step, finish = super().recurrence(x, pos, cache)

        def shrunk(state, loop):
            state = step(state, loop)
            return state._replace(h=0.9 * state.h)

        return Recurrence(start, shrunk, finish)


class HalfOpenAttention(LoopAttention):
    def mix(self, q, kv, pos, cache, earlier):
        out, kept = super().mix(q, kv, pos, cache, earlier)
        if earlier is None:
            return out, kept
        (gates,) = kept
        return out / 2, (gates / 2,)


class HalfOpen(LoopedQwen):
    def make_block(self, index):
        return Block(self.config, HalfOpenAttention(self.config))


class OwnMaskAttention(Attention):
    """Reads the boundaries of packed examples itself."""

    def mix(self, q, kv, pos, cache, earlier):
        example = torch.searchsorted(pos.bounds, torch.arange(q.size(2)), right=True)
        visible = (example[:, None] == example).tril()
        return torch.nn.functional.scaled_dot_product_attention(q, *kv, visible), kv


def trained_on_a_task(out_dir):
    archs.ARCHS["fading"] = archs._from_file(__name__, "Fading")
    tasks.TASKS["parity"] = tasks.Task(parity, "01")
    flags = ["--arch=fading", "--data=task:parity", "--difficulty=2..6", "--dim=16", "--n_heads=2", "--seq_len=16"]
    flags += ["--batch_size=6", "--max_steps=8", "--lr=2e-2", "--backprop_loops=2", "--device=cpu", "--dtype=float32"]
    train.main([*flags, f"--out_dir={out_dir}"])

    model, tokenizer = looplab.load(out_dir, device="cpu", sharpness=3.0)
    trace = model.trace(tokenizer.prompt("0110"), n_loops=4)
    return {
        "states": trace.states.square().mean((1, 2, 3)).tolist(),
        "logits": trace.logits[:, 0, -1, 0].tolist(),
        "depth": trace.depth.flatten().tolist(),
        "answer": [int(char) for char in looplab.generate(model, tokenizer, "011010")],
    }


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for _, parameter in sorted(model.named_parameters()):
        parameter.data = parameter.data + 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def subclasses():
    shape, tokens = {"dim": 16, "n_heads": 2, "vocab_size": 11}, torch.arange(14).view(2, 7) * 5 % 11
    layers = {"prelude_layers": 1, "recurrent_layers": 1, "coda_layers": 1}
    models = {
        "twice": Twice(TransformerConfig(**shape, n_layers=1, n_loops=2)),
        "own_loop": OwnLoop(TransformerConfig(**shape, n_layers=1, n_loops=2)),
        "ultron": ShrunkUltron(UltronConfig(**shape, **layers, n_loops=2, act_threshold=0.6)),
        "half_open": HalfOpen(LoopedQwenConfig(**shape, n_layers=1, loop_window=2, gate_bias=0.0)),
    }
    torch.manual_seed(0)
    found = {}
    for name, model in models.items():
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        sums = randomized(model)(Batch(tokens[:, :-1], tokens[:, 1:].flatten(), depths=[2, 2]))
        logged = model.after_update(sums.get("tally"))
        found[name] = [sums["loss"].item(), *(value.sum().item() for value in logged.values())]
        with torch.no_grad():
            found[name] += model.eval().trace(tokens, 2).logits[:, 1, -1, 3].tolist()
            cache = KVCache()
            found[name] += [model.logits(part, cache=cache)[0][0, -1, 3].item() for part in tokens.split([5, 2], 1)]
            found[name] += [cache.length, *(layer.end for layer in cache.layers.values())]

    packed = Batch(tokens[:1], tokens[1], bounds=torch.tensor([0, 3, 7], dtype=torch.int32))
    model = Transformer(TransformerConfig(**shape, n_layers=1))
    model.layers[0].self_attn = OwnMaskAttention(model.config)
    return found | {"own_mask": [randomized(model)(packed)["loss"].item()]}


def unequal_prompts():
    torch.manual_seed(0)
    model = randomized(Fading(FadingConfig(dim=16, n_heads=2, vocab_size=50, tie_embeddings=False))).eval()
    steps = generate(model, [[2, 9, 1, 30, 4, 4, 17], [7]], 6, temperature=0)
    return {"greedy": [token for step, _ in steps for token in step]}


def kernels_directly():
    q, k, v = torch.arange(96.0).sin().view(3, 2, 1, 4, 4)
    layer = kernels.LayerCache()
    layer.extend((k[:, :, :3], v[:, :, :3]))
    newest = attend(q[:, :, 3:], *layer.extend((k[:, :, 3:], v[:, :, 3:])), 0, torch.tensor([[4], [2]]))
    doubled = kernels.repeat_rows(lambda state, t, n: 2 * state, torch.ones(3), [3, 1, 1])
    return {"newest": newest.flatten().tolist(), "doubled": doubled.tolist()}


def main(out_dir):
    return trained_on_a_task(out_dir) | subclasses() | unequal_prompts() | kernels_directly()

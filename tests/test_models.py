import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    LAYERS,
    MODELS,
    SHAPE,
    VOCAB,
    assert_close,
    batch_of,
    first_is_quick,
    gradients,
    ids,
    randomize,
    tiny,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import model as base
import train
from model import Batch, KVCache, Transformer, TransformerConfig, attend
from support import attention, expert_kernels, kernels
from support.attention import Mask
from ultron import Ultron, UltronConfig

every_model = pytest.mark.parametrize("name", MODELS)
ULTRONS = [name for name, (arch, _) in MODELS.items() if arch == "ultron"]


def final_states(model, tokens, depths, bounds=None):
    return model.hidden(*model.embed(tokens, None, bounds), depths, None).states


@every_model
@torch.no_grad()
def test_no_position_sees_the_future(name):
    model, tokens = tiny(name).eval(), ids(2, 20)
    changed = torch.cat([tokens[:, :11], (tokens[:, 11:] + 1) % VOCAB], dim=1)
    before, after = model.logits(tokens)[0], model.logits(changed)[0]
    assert_close(after[:, :11], before[:, :11], 1e-5)
    assert (after[:, 11] - before[:, 11]).abs().max() > 1e-2


@every_model
@pytest.mark.parametrize("rows", first_is_quick([1, 3]))
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(name, rows):
    model, tokens, cache = tiny(name).eval(), ids(rows, 24), KVCache()
    parts = [model.logits(part, cache=cache) for part in tokens.split([5, 1, 1, 4] + [1] * 13, dim=1)]
    logits, depth = model.train().logits(tokens)  # in training mode no loop is skipped
    assert_close(torch.cat([part[0] for part in parts], dim=1), logits)
    assert torch.equal(torch.cat([part[1] for part in parts], dim=1), depth)


@torch.no_grad()
def test_halting_really_skips_loops_when_decoding():
    model, cache, calls = tiny("halting").eval(), KVCache(), []
    model.core[0].register_forward_hook(lambda *_: calls.append(1))
    depths = [int(model.logits(token, 8, cache)[1]) for token in ids(1, 20).split(1, dim=1)]
    assert len(set(depths)) > 1 and len(calls) == sum(depths) < 8 * 20


@pytest.mark.parametrize("window", [1, 3, 4, 7, 13, 40])
@pytest.mark.parametrize("banded_from", [0, 99])
def test_windowed_attention_equals_a_masked_softmax(window, banded_from, monkeypatch):
    monkeypatch.setattr(attention, "_BANDED_FROM", banded_from)
    q, k, v = torch.randn(2, 4, 14, 8), torch.randn(2, 2, 14, 8), torch.randn(2, 2, 14, 8)
    distance = torch.arange(14)[:, None] - torch.arange(14)
    scores = (q @ k.repeat_interleave(2, 1).mT / 8**0.5).masked_fill((distance < 0) | (distance >= window), -math.inf)
    assert_close(attend(q, k, v, window), scores.softmax(-1) @ v.repeat_interleave(2, 1))


@pytest.mark.parametrize("keys", [{}, {"attn_type": "mla"}, {"act_threshold": 0.99}])
@torch.no_grad()
def test_ultron_sees_no_further_than_its_window_lets_each_block(keys):
    model, tokens = tiny("ultron", sliding_window=2, **keys).eval(), ids(1, 12)
    changed = tokens.index_fill(1, torch.tensor([0]), 0)
    reached = (model(changed, n_loops=2) != model(tokens, n_loops=2)).any(-1)[0]
    assert reached[:4].all() and not reached[7:].any()  # six blocks, one position each


def test_flops_count_only_the_keys_in_the_window():
    windowed, full = tiny("ultron", sliding_window=4), tiny("ultron")
    assert windowed.flops(32, 3, True) == full.flops(4, 3, True) < full.flops(32, 3, True)


@torch.no_grad()
def test_without_rotation_one_layer_is_blind_to_order():
    model, tokens = tiny("transformer", n_layers=1, rope_theta=0), ids(1, 6)
    assert_close(model(tokens[:, [3, 1, 4, 0, 2, 5]])[:, -1], model(tokens)[:, -1], 1e-5)


@pytest.mark.parametrize("T", [1, 3, 9])
@pytest.mark.parametrize("window", [0, 2])
def test_attention_over_padding_equals_each_sequence_alone(T, window):
    q, k, v, lengths = torch.randn(3, 4, T, 8), torch.randn(3, 2, 12, 8), torch.randn(3, 2, 12, 8), [12, 9, 10]
    alone = [attend(q[[i]], k[[i], :, -n:], v[[i], :, -n:], window) for i, n in enumerate(lengths)]
    assert_close(attend(q, k, v, window, Mask(lengths=torch.tensor(lengths)[:, None])), torch.cat(alone))


@pytest.mark.parametrize("starts", [[0, 5, 12], [0, 1, 4, 6, 7, 12]])
@pytest.mark.parametrize("window", [0, 3])
def test_attention_over_packed_examples_follows_the_masks_matrix(starts, window):
    (q, k, v), mask = torch.randn(3, 1, 2, 12, 8), Mask(window, torch.tensor(starts, dtype=torch.int32))
    expected = F.scaled_dot_product_attention(q, k, v, mask.matrix(12, 12, q.device))
    assert_close(attend(q, k, v, window, mask), expected)


def test_a_window_costs_in_proportion_to_the_length():
    def cost(length):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            attend(*torch.randn(3, 1, 2, length, 8), window=16)
        return counter.get_total_flops()

    assert 3.9 < cost(1024) / cost(256) < 4.2


@pytest.mark.parametrize("name", ULTRONS)
def test_mixed_depths_equal_the_rows_one_by_one(name):
    model, tokens, depths = tiny(name), ids(5, 9), [2, 7, 1, 4, 2]
    alone = [batch_of(row[None], [depth]) for row, depth in zip(tokens, depths, strict=True)]
    assert_close(gradients(model, batch_of(tokens, depths)), gradients(model, *alone), 2e-3)


def test_a_finished_sequence_costs_nothing_more():
    model, rows = tiny("truncated"), []
    model.core[0].register_forward_hook(lambda _, inputs, out: rows.append((len(inputs[0]), out[0].requires_grad)))
    model(batch_of(ids(4, 9), [1, 5, 3, 2]))
    assert rows == [(2, False), (1, False), (1, False), (4, True), (3, True)]


def written_out(model, tokens, depth):
    """Ultron's equations, for rows of one depth, with a stopped token's state frozen."""
    c, (x, pos) = model.config, model.embed(tokens)
    dt, lora, halting = F.softplus(model.injection.delta), model.loop_lora, model.halting
    u = dt * (model.prelude_norm(model.prelude[0](x, pos)[0]) @ model.injection.B.weight.T)
    A, h = torch.exp(-dt * model.injection.a.exp()), torch.zeros_like(u)
    out, spent, ponder, running, kept = 0, 0, 0, torch.ones(tokens.shape, dtype=torch.bool), {}
    for t in range(depth):
        with torch.set_grad_enabled(t >= depth - (c.backprop_loops or depth)):
            z = A * h + u
            for block in model.core:
                z, kept[block], _ = block(z, pos, None, (running, kept[block]) if t else None)
            z = z + lora.up(lora.scales[min(t, 2 * c.n_loops - 1)] * lora.down(F.rms_norm(z, (c.dim,), eps=1e-6)))
            h = torch.where(running[..., None], z, h)
        if halting:
            p = torch.sigmoid(F.rms_norm(h, (c.dim,), eps=1e-6) @ halting.w + halting.b)
            stops = running & ((spent + p >= c.act_threshold) | (t == depth - 1))
            weight = torch.where(stops, 1 - spent, p) * running
            out, spent, ponder = out + weight[..., None] * h, spent + weight, ponder + running + stops * weight
            running = running & ~stops
    logits = model.norm(model.coda[0](out if halting else h, pos)[0]) @ model.head.T
    return logits, c.ponder_cost * (ponder.sum() if halting else 0)


@pytest.mark.parametrize("name", ULTRONS)
@pytest.mark.parametrize("depth", first_is_quick([3, 1, 10]))
def test_ultron_follows_its_equations(name, depth):
    model, tokens = tiny(name), ids(2, 9)
    total, grads = gradients(model, batch_of(tokens, [depth] * 2))
    model.zero_grad()
    logits, penalty = written_out(model, tokens[:, :-1], depth)
    expected = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum") + penalty
    expected.backward()
    assert_close((total, grads), (expected.item(), {n: p.grad for n, p in model.named_parameters()}), 2e-3)


@pytest.mark.parametrize("bias", [-9.0, -1.0, 0.5, 9.0])
@torch.no_grad()
def test_halting_weights_sum_to_one(bias):
    model, seen = tiny("halting"), []
    model.halting.b.fill_(bias)
    model.loop_lora.register_forward_hook(lambda _, __, h: h.index_fill(-1, torch.tensor([0]), 1.0))
    model.coda[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., 0]))
    model(batch_of(ids(3, 9), [1, 6, 3]))
    assert_close(seen[0], torch.ones(3, 8), 1e-5)  # the weighted sum of a channel that is 1 on every loop


def test_ultron_starts_as_designed():
    model = Ultron(UltronConfig(**SHAPE | LAYERS))
    assert_close(model.injection.decay(), torch.full((32,), 5**-0.5))
    assert model.logits(ids(1, 5))[1].tolist() == [[4] * 5]  # every loop runs, and so can learn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_spectral_radius_stays_below_one(dtype):
    model, extremes = tiny("ultron", dim=64), torch.tensor([-1e30, -1e4, -30, -1, 0, 30, 1e4, 1e30])
    model.injection.a.data, model.injection.delta.data = torch.cartesian_prod(extremes, extremes).T
    with torch.autocast("cpu", torch.bfloat16):
        A = model.to(dtype).injection.decay()
    assert A.min() > 0 and A.max() < 1 and model.after_update(None)["spectral_radius"] == A.max()


@pytest.mark.parametrize("sampling", ["poisson", "geometric", "fixed"])
def test_depths_are_drawn_for_each_sequence(sampling):
    depths = tiny("ultron", depth_sampling=sampling).draw_depths(20_000, torch.Generator().manual_seed(0))
    mean = {"poisson": 3.98, "geometric": 4 * (1 - 0.75**8), "fixed": 4}[sampling]  # after the clip at 8
    assert set(depths) == ({4} if sampling == "fixed" else set(range(1, 9)))
    assert sum(depths) / len(depths) == pytest.approx(mean, abs=0.05)


def plain_experts(layer, x):
    scores = torch.sigmoid(x @ layer.router.T)
    chosen = torch.zeros_like(scores).scatter(-1, (scores + layer.selection_bias).topk(layer.k).indices, 1)
    share = scores * chosen / (scores * chosen).sum(-1, keepdim=True)
    outs = [
        (F.silu(x @ g.T) * (x @ u.T)) @ d.T
        for g, u, d in zip(layer.gate_weight, layer.up_weight, layer.down_weight, strict=True)
    ]
    return layer.shared_experts(x) + sum(share[..., e, None] * out for e, out in enumerate(outs))


@pytest.mark.parametrize("grouped", [False, True])
def test_sorted_experts_equal_a_plain_loop(grouped, monkeypatch):
    products = expert_kernels._matmul_by_expert
    monkeypatch.setattr(expert_kernels, "_matmul_by_expert", lambda counts, _: products(counts, grouped))
    layer, x = tiny("experts").core[0].mlp, torch.randn(2, 9, 32, requires_grad=True)
    layer.selection_bias[1] = -9  # an idle expert
    outs, wanted = (layer(x)[0], plain_experts(layer, x)), [x, *layer.parameters()]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), wanted) for out in outs), 1e-3)


@torch.no_grad()
@pytest.mark.slow
def test_an_overloaded_experts_share_falls():
    model, batch = tiny("experts", balance_rate=0.02), batch_of(ids(8, 17))
    model.core[0].mlp.selection_bias[0] = 1.0
    shares = []
    for _ in range(60):
        with torch.enable_grad():
            tally = model(batch).last.tally.detach()
        shares.append(model.after_update(tally)["expert_load"][0, 0])
    assert shares[0] == 0.5 and shares[-1] < 0.3


@pytest.mark.parametrize("name", ["transformer", "windowed"])
def test_the_chunked_loss_equals_the_plain_one(name, monkeypatch):
    model, tokens, scored = tiny(name), ids(3, 12), torch.tensor([0, 1, 5, 11, 12, 20, 21, 22, 32])
    targets, sizes = tokens[:, 1:].flatten()[scored], []
    monkeypatch.setattr(kernels, "_LOGITS_A_CHUNK", {"cpu": 4 * VOCAB})
    model.softmax.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    batch = Batch(tokens[:, :-1], targets, [1] * len(tokens), scored)
    total, grads = gradients(model, batch)
    model.zero_grad()
    plain = F.cross_entropy(model.logits(tokens[:, :-1])[0].flatten(0, 1)[scored], targets, reduction="sum")
    plain.backward()
    assert sizes == [4, 4, 1]
    assert_close((total, grads), (plain.item(), {n: p.grad for n, p in model.named_parameters()}))
    with torch.no_grad():
        assert_close(model(batch).sums["loss"], plain)


@every_model
@pytest.mark.slow
def test_checkpointed_equals_eager(name):
    model = tiny(name, dropout=0.2)
    batch = batch_of(ids(3, 12), model.draw_depths(3, torch.Generator().manual_seed(3)))
    results = []
    for checkpointed in (False, True):
        for block in model.blocks():
            block.checkpointed = checkpointed
        torch.manual_seed(0)
        results.append(gradients(model, batch))
    assert_close(*results, 1e-5)


@every_model
@pytest.mark.slow
def test_packed_examples_equal_separate_ones(name):
    model, examples = tiny(name), [ids(1, n, seed=n) for n in (6, 13, 2)]
    batches = [batch_of(example, [model.config.n_loops]) for example in examples]
    tokens, targets = torch.cat([b.tokens for b in batches], 1), torch.cat([b.targets for b in batches])
    packed = Batch(tokens, targets, [model.config.n_loops], cu_seqlens=torch.tensor([0, 5, 17, 18], dtype=torch.int32))
    assert_close(gradients(model, packed), gradients(model, *batches), 2e-3)
    changed = tokens.index_fill(1, torch.arange(5), 7)
    before, after = (final_states(model, t, [model.config.n_loops], packed.cu_seqlens) for t in (tokens, changed))
    assert_close(after[:, 5:], before[:, 5:], 1e-5)


@pytest.mark.slow
def test_compiled_equals_eager():
    torch.compiler.reset()
    model, batch = tiny("transformer"), batch_of(ids(3, 12))
    expected = gradients(model, batch)
    train.compile_model(model, use_fsdp=True)
    assert_close(gradients(model, batch), expected, 1e-3)


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.slow
def test_depths_and_routing_neither_recompile_nor_break_a_graph(in_bfloat16):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    model = tiny("experts", recurrent_layers=1)
    eager, draws, graphs = copy.deepcopy(model), torch.Generator().manual_seed(0), []
    with torch.compiler.set_stance(force_backend="aot_eager"), torch.autocast("cpu", enabled=in_bfloat16):
        train.compile_model(model, use_fsdp=True)
        for step in range(12):
            batch = batch_of(ids(5, 9, seed=step), model.draw_depths(5, draws))
            result = gradients(model, batch)
            graphs.append(counters["stats"]["unique_graphs"])
    # A part gets another graph for a batch of one, and the core one more for keys that a smaller batch has copied
    assert 0 < graphs[2] == graphs[-1] <= 12 and not counters["graph_break"]
    if not in_bfloat16:
        assert_close(result, gradients(eager, batch), 1e-3)


@pytest.mark.parametrize("name", ["transformer", "ultron", "truncated", "halting", "experts"])
@pytest.mark.slow
def test_flops_agree_with_torchs_counter(name, monkeypatch):
    model = tiny(name)
    depths = [1, 1, 1] if name == "transformer" else [5, 1, 3]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        gradients(model, batch_of(ids(3, 17), depths))
    ours = sum(16 * (model.flops(16, depth, True) + 6 * model.head.numel()) for depth in depths)
    in_place = 3 * 16 * 2 * model.head.numel()  # the counter does not see addmm_, which sums the head's gradient
    assert ours in (counter.get_total_flops(), counter.get_total_flops() + in_place)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "experts"])  # routing needs real values
@pytest.mark.slow
def test_no_tensor_is_made_on_the_wrong_device(name):
    model = tiny(name).to("meta")
    assert final_states(model, ids(2, 12).to("meta"), model.draw_depths(2, torch.Generator())).is_meta


@torch.no_grad()
def test_with_its_gates_shut_the_looped_model_is_its_base():
    looped, tokens = tiny("looped"), ids(2, 20)
    dense = Transformer(TransformerConfig(**SHAPE, n_layers=2))
    assert not dense.load_state_dict(looped.state_dict(), strict=False).missing_keys
    assert (looped.logits(tokens)[0] - dense.logits(tokens)[0]).abs().max() > 1e-2
    assert_close(looped.logits(tokens, n_loops=1)[0], dense.logits(tokens)[0], 1e-6)
    shut = type(looped)(type(looped.config)(**SHAPE, n_layers=2, loop_window=3, gate_bias=30))
    shut.load_state_dict(dense.state_dict(), strict=False)
    assert_close(shut.logits(tokens)[0], dense.logits(tokens)[0], 1e-6)


@torch.no_grad()
def test_caches_are_no_larger_than_they_need_be():
    def cached(model, length):
        cache = KVCache()
        for token in ids(1, length).split(1, dim=1):
            model.eval().logits(token, cache=cache)
        return {loop: sum(t.numel() for t in layer.buffers) for (_, loop), layer in cache.layers.items()}

    looped = cached(tiny("looped"), 60)
    assert looped[1] * 10 < looped[0]  # the second pass keeps only its window
    assert cached(tiny("latent"), 8)[0] * 2 == cached(tiny("halting"), 8)[0]  # 8 + 8 channels against 2 x 2 x 8


def test_rmsnorm_and_its_gradients_equal_torchs():
    norm, x, upstream = (
        randomize(base.RMSNorm(24, 1e-3)),
        torch.randn(2, 5, 3, 24, requires_grad=True),
        torch.randn(2, 3, 5, 24),
    )
    outs = norm(x.transpose(1, 2)), F.rms_norm(x.transpose(1, 2), (24,), norm.weight, 1e-3)
    assert_close(*((out, torch.autograd.grad(out, [x, norm.weight], upstream)) for out in outs), 1e-5)
    with torch.no_grad():
        assert_close(norm(x.transpose(1, 2)), outs[1], 1e-5)

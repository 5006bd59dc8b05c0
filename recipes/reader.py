"""A looped reader: it reads each sentence once, and then passes what it knows from name to name, a hop in each loop.

    e   = Prelude(x)                                blocks that see one sentence, both ways
    u   = B rms(e) + Asked(x)                       from here on only the names are kept, once for each sentence
    z_t = NameBlock(sigmoid(a) * h_{t-1} + u)       a name sees itself in the other sentences
    h_t = rms(SentenceBlock(z_t))                   and then the other names in its sentence
    answer = Head(rms(h_L at the question's last name but one))

It is given where the sentences end, and which words are the same name: those are its links. A name means nothing: it is
embedded as the first, second or third of its sentence. The question is the last sentence, and its names are marked
wherever they stand. The loop has no positions, so a long story looks like a short one, and only needs more loops.

Shapes: B stories, with N words in all; S sentences of up to W words; up to K kept names in a story; C channels.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    Attention,
    Block,
    Hidden,
    LanguageModel,
    Loop,
    ModelConfig,
    Positions,
    Recurrence,
    require,
    token_flops,
)
from support.data.word_tokenizer import N_NAMES, SENTENCE_ENDS


@dataclass
class ReaderConfig(ModelConfig):
    prelude_layers: int = 2  # blocks that read each sentence
    n_loops: int = 8  # at a fixed depth; if untied, the pairs of blocks
    depth_sampling: Literal["difficulty", "fixed", "poisson"] = "difficulty"  # a harder problem gets more loops
    depth_slack: int = 3  # up to so many more than its difficulty
    min_loops: int = 1  # the fewest that a problem gets
    loop_loss: Literal["last", "every"] = "every"  # every: the last two loops have a loss
    links: bool = True  # false, as a control: in the loop all names see each other, and each has its own embedding
    untied: bool = False  # true, as a control: each of n_loops loops has its own blocks
    name_share: float = 0.2  # of the words, those that are kept; it only serves the count of FLOPs


class State(NamedTuple):
    h: Tensor  # (B, K, C)
    u: Tensor  # (B, K, C)
    same_name: Tensor  # (B, 1, K, K) which see which
    same_sentence: Tensor  # (B, 1, K, K)


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def same(values: Tensor) -> Tensor:
    """From (B, K) to (B, 1, K, K)."""
    return values[:, None, :, None] == values[:, None, None, :]


def in_rows(values: Tensor, groups: Tensor) -> Tensor:
    """A row for each run of equal `groups`, padded with -1."""
    sizes = groups.unique_consecutive(return_counts=True)[1]
    return nn.utils.rnn.pad_sequence(values.split(sizes.tolist()), batch_first=True, padding_value=-1)


class LinkedAttention(Attention):
    def mix(self, q: Tensor, kv: Any, pos: Positions, cache: Any, links: Tensor) -> Any:
        k, v = kv
        return F.scaled_dot_product_attention(q, k, v, links, enable_gqa=True), kv


def linked_blocks(config: ReaderConfig, n: int) -> nn.ModuleList:
    return nn.ModuleList(Block(config, LinkedAttention(config)) for _ in range(n))


class Reader(LanguageModel):
    def __init__(self, config: ReaderConfig) -> None:
        super().__init__(config)
        nn.init.normal_(self.embed_tokens.weight)
        self.prelude = linked_blocks(config, config.prelude_layers)
        self.B = nn.Linear(config.dim, config.dim, bias=False)
        self.a = nn.Parameter(torch.ones(config.dim))
        self.name_blocks = linked_blocks(config, config.n_loops if config.untied else 1)
        self.sentence_blocks = linked_blocks(config, len(self.name_blocks))

    def recurrence(self, x: Tensor, pos: Positions, cache: Any) -> Recurrence:
        words, stories = pos.tokens[pos.real(x)], pos.real(x).nonzero()[:, 0]  # (N,)
        ends = torch.isin(words, words.new_tensor(SENTENCE_ENDS)).long()
        sentences = stories + ends.cumsum(0) - ends  # (N,) a number for each
        e, is_kept = self.read(in_rows(words, sentences))

        in_question = sentences == in_rows(sentences, stories).amax(1)[stories]
        n_asked = stories[is_kept & in_question].bincount(minlength=len(x))  # (B,)
        require(n_asked.all(), "the reader needs train_on=label, and a name in every question: see --names")

        e, names, sentences = (in_rows(each, stories[is_kept]) for each in (e, words[is_kept], sentences[is_kept]))
        is_real = names >= 0  # (B, K)
        is_asked = names < n_asked[:, None]  # the tokenizer numbers those first
        u = self.B(rms(e)) + self.embed_tokens(names.clamp(min=0)) * is_asked[..., None]
        links = (same(names), same(sentences)) if self.config.links else (same(is_real), same(is_real))
        nowhere = replace(pos, rotation=None)

        def step(s: State, loop: Loop) -> State:
            i = loop.t % len(self.name_blocks)
            z, _, _ = self.name_blocks[i](self.a.sigmoid() * s.h + s.u, nowhere, None, s.same_name)
            h, _, _ = self.sentence_blocks[i](z, nowhere, None, s.same_sentence)
            return s._replace(h=rms(h))  # without this norm, more loops than in training do harm

        def finish(s: State) -> Hidden:
            answer = s.h[range(len(x)), is_real.sum(1) - n_asked.clamp(max=2)]  # (B, C)
            return Hidden(answer[:, None].expand_as(x))  # the target is at the last word

        return Recurrence(State(torch.zeros_like(u), u, *links), step, finish)

    def read(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """The prelude, on sentences (S, W). Returns e at each name's first mention there, and (N,) which those are."""
        is_real = words >= 0
        is_name = is_real & (words < N_NAMES)
        first = same(words)[:, 0].byte().argmax(2)  # (S, W) where each word first stands
        is_kept = is_name & (first == torch.arange(words.size(1), device=words.device))
        if self.config.links:
            words = torch.where(is_name, N_NAMES - is_kept.cumsum(1).gather(1, first), words)

        distinct, which = words.unique(dim=0, return_inverse=True)  # without their names, many sentences are the same
        e, pos = self.embed(distinct.clamp(min=0))
        for block in self.prelude:
            e, _, _ = block(e, pos, None, same(distinct >= 0))
        return e.index_select(0, which)[is_kept], is_kept[is_real]

    def weigh_loops(self, losses: Tensor, states: Tensor, ran: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Only the last two loops have a loss. With the last alone, long chains are learned far more slowly."""
        counts = ran & (ran.cumsum(0) > ran.sum(0) - 2)  # (L, B)
        return (losses * counts).sum(0) / counts.sum(0), {}

    def flops(self, context: int, depth: int, backward: bool) -> float:
        """As if there were no padding, and no two sentences were the same."""
        share = self.config.name_share
        prelude = token_flops(self.prelude, round(2 / share), backward)  # a sentence has about two names
        a_block = token_flops(self.name_blocks[0], round(share * context), backward)
        return prelude + share * (token_flops(self.B, 0, backward) + 2 * depth * a_block)

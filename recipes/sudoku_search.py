"""A looped network that solves Sudoku by deducing, guessing, noticing a conflict and going back.

The state h has C channels for each of the 729 (cell, digit) pairs. A pair is in four groups of nine, of which exactly
one is true: its cell, and its digit in its row, its column and its box. No weight depends on a position or a digit.
With u an embedding of whether the pair is known to be true or false, each layer computes

    x = sigmoid(a) * h + u
    m = log(eps + the sum of softplus(V x) over the other eight pairs of a group)       for each of the four groups
    h = x + W m + MLP([RMSNorm(x), m])

which can express belief propagation. One head reads each pair's logit from h, and another whether the board has a
conflict. Every few loops comes a move of a depth-first search, which is given and not learned:

    a conflict       go back to the h before the latest guess, and take that guess to be false
    no progress      guess the likelier digit of a cell that has two likely ones
    else             go on deducing

Both heads are learned from the answers alone. At test time nothing checks the rules: the network is the only judge.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    Batch,
    Hidden,
    KVCache,
    LanguageModel,
    Loop,
    Loops,
    ModelConfig,
    Objective,
    Positions,
    Recurrence,
    linear,
    require,
    token_flops,
)

BOARD = (3, 3, 3, 3, 9)  # the pairs, by band, row in the band, stack, column in the stack, and digit
GROUPS = [(5,), (3, 4), (1, 2), (2, 4)]  # the axes along which a cell, a row, a column and a box lie, after the batch's
FRAMES = 12  # of the stack. Frame 0 is the empty start, so going back past the first guess starts the search again
SURE = 0.9  # a cell's probability
CALM_LOOPS = 4  # before a board counts as solved. A conflict takes a loop or two to show
PRIME = 1_000_003


@dataclass
class SearchConfig(ModelConfig):
    n_loops: int = 4  # in one update, which ends with a move
    n_layers: int = 3  # in one loop
    message_dim: int = 4  # channels that a pair sends to each of its groups
    guessing: bool = True  # false: only deduce
    loops_per_move: int = 4  # outside training
    min_progress: float = 2.0  # guess if the cells' top probabilities have grown by less than this since the last move
    give_up: float = 0.8  # go back if a conflict is more likely than this
    conflict_weight: float = 0.3  # of the conflict's loss, against the mean loss of the cells
    right_guesses: float = 0.7  # in training, the share of guesses that are set right; the others are set wrong
    blunders: float = 0.05  # in training, how often a move writes a wrong digit anywhere, as a mistyped clue would
    wrong_moves: int = 6  # in training, the most moves on a board that has a wrong guess

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.grid == "9x9" and self.tie_embeddings, "this model needs grid=9x9 and tie_embeddings=True")
        self.at_least(1, "n_layers", "message_dim", "loops_per_move")


class State(NamedTuple):
    h: Tensor  # (B, 81, 9 C) the pairs of each cell
    known: Tensor  # (B, 729) by a clue or a guess: 1 if the pair is true, -1 if it is false, else 0
    logits: Tensor  # (B, 81, 9) of the digits
    conflict: Tensor  # (B,) the logit of "something in `known` is wrong"
    stack_h: Tensor  # (B, FRAMES, 81, 9 C) h before each open guess, in float16
    stack_known: Tensor  # (B, FRAMES, 729) and what is known if that guess is false
    top: Tensor  # (B,) the latest frame
    confidence: Tensor  # (B,) at the last move: the sum of the cells' top probabilities
    calm: Tensor  # (B,) the latest loops in which every cell was sure, and a conflict unlikely
    guesses: Tensor  # (B,) so far
    wrong_moves: Tensor  # (B,) in training: the moves since a guess went wrong


def softplus(x: Tensor) -> Tensor:
    """On a CPU, torch's own is slower, and its rounding depends on a board's place in the batch."""
    return x.clamp(max=60).exp().log1p()


class Layer(nn.Module):
    def __init__(self, config: SearchConfig) -> None:
        super().__init__()
        C, M = config.dim, 4 * config.message_dim
        self.inject = linear(2, C, bias=True)
        nn.init.normal_(self.inject.weight)
        self.a = nn.Parameter(torch.zeros(C))
        self.send = linear(C, M, bias=True)
        self.receive = linear(M, C, zero=True)  # without this straight path, deduction is learned far more slowly
        self.up = linear(C + M, config.intermediate_dim, bias=True)
        self.down = linear(config.intermediate_dim, C, zero=True)

    def forward(self, h: Tensor, known: Tensor) -> Tensor:
        x = torch.addcmul(self.inject(known), self.a.sigmoid(), h)  # (B, 729, C)
        z = softplus(self.send(x)).view(len(x), *BOARD, 4, -1)
        sums = [sent.sum(axes, keepdim=True).expand_as(sent) for sent, axes in zip(z.unbind(-2), GROUPS, strict=True)]
        m = (torch.stack(sums, -2) - z + 1e-3).log().view(len(x), 729, -1)  # (B, 729, M)
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return x + self.receive(m) + self.down(self.up(torch.cat([normed, m], -1)).relu())


class Search(LanguageModel):
    salt: Tensor

    def __init__(self, config: SearchConfig) -> None:
        super().__init__(config)
        # With the identity as the tied embedding, the loop reads one-hot cells and writes logits
        self.embed_tokens = nn.Embedding.from_pretrained(torch.eye(config.vocab_size))
        self.norm = nn.Identity()
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.n_layers))
        self.heads = linear(config.dim, 1 + 8, bias=True)  # for each pair, its logit and eight signs of a conflict
        self.judge = linear(8, 1, bias=True, zero=True)
        self.register_buffer("salt", torch.randint(PRIME, (2, 729)))

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        def step(s: State, loop: Loop) -> State:
            is_due = loop.t > 0 and loop.t % self.config.loops_per_move == 0
            if is_due and not self.training:  # in training, the objective moves
                s = self.move(s, goes_back=s.conflict.sigmoid() > self.config.give_up)
            s = self.deduce(s)
            is_calm = is_full(s) & (s.conflict.sigmoid() < 0.05)
            return s._replace(calm=(s.calm + 1) * is_calm)

        def finish(s: State) -> Hidden:
            logits = F.pad(s.logits, (1, 1), value=-1e4)  # never the blank, and never the end of text
            return Hidden(logits, figures={"guesses": s.guesses})

        return Recurrence(first_state(x, self.config.dim), step, finish, None if self.training else is_solved)

    def deduce(self, s: State) -> State:
        h = s.h.view(len(s.h), 729, -1)  # (B, 729, C)
        known = torch.stack([s.known > 0, s.known < 0], -1).to(h.dtype)
        for layer in self.layers:
            h = layer(h, known)
        out = self.heads(h).to(h.dtype)  # (B, 729, 9)
        logits = torch.where(s.known == 0, out[..., 0], 30 * s.known)  # a clue can't be overruled

        # The log of a sum is large whether one pair is badly contradicted or many pairs are a little
        signs = (softplus(out[..., 1:]).sum(1) / 9 + 0.01).log()  # (B, 8)
        conflict = self.judge(signs)[:, 0].to(h.dtype)
        return s._replace(h=h.view_as(s.h), logits=logits.view(-1, 81, 9), conflict=conflict)

    @torch.no_grad()
    def move(self, s: State, goes_back: Tensor) -> State:
        if not self.config.guessing:
            return s
        noise = self.draws(s).view(-1, 81, 9)  # it breaks ties, and varies a search that starts again
        p, digits = (s.logits + 0.01 * noise).softmax(-1).topk(2)  # (B, 81, 2)
        confidence = p[..., 0].sum(1)
        is_stuck = confidence < s.confidence + self.config.min_progress

        # A guess in a cell that is torn between two digits teaches the most, whichever way it turns out
        pairs = 9 * torch.arange(81, device=p.device) + digits[..., 0]  # (B, 81)
        is_open = (s.known.gather(1, pairs) == 0) & (p[..., 0] <= SURE)
        score = (p[..., 0] / 4 + p[..., 1] + 0.05 * noise[..., 0]) * is_open
        pair = pairs.gather(1, score.argmax(1, keepdim=True))[:, 0]  # (B,)

        is_full_but_doubted = is_stuck & ~is_open.any(1) & (s.calm == 0)
        goes_back = goes_back | is_full_but_doubted
        s = guess(s._replace(confidence=confidence), is_stuck & is_open.any(1) & ~goes_back, pair)
        return go_back(s, goes_back)

    def draws(self, s: State) -> Tensor:
        """(B, 729) between 0 and 1. They are a hash of the board's own search, so its batch makes no difference."""
        key = ((s.known * self.salt[0]).sum(1) + s.guesses) % PRIME
        return key[:, None] * self.salt[1] % PRIME / PRIME

    def objective(self, batch: Batch, loops: Loops) -> Objective:
        s = loops.outputs[-1].loop_state
        is_true = batch.labels[..., None] == torch.arange(1, 10, device=s.h.device)  # (B, 81, 9)
        answer = torch.where(is_true, 1, -1).flatten(1)  # (B, 729) as in `known`
        is_wrong = contradicts(s.known, answer)  # (B,)

        # After a wrong guess a board has no answer, so only the conflict is learned from it
        digit_loss = loops.losses.mean(0) * batch.for_each_target(~is_wrong)  # (N,)
        conflict = torch.stack([out.loop_state.conflict for out in loops.outputs])  # (L, B)
        label = is_wrong.to(conflict.dtype).expand_as(conflict)
        conflict_loss = F.binary_cross_entropy_with_logits(conflict, label, reduction="none").mean(0)
        figures = {"digit_loss": digit_loss, "conflict_loss": batch.for_each_target(conflict_loss)}
        loss = digit_loss.sum() + self.config.conflict_weight * figures["conflict_loss"].sum()

        with torch.no_grad():
            moved = self.blunder(self.taught_move(s, answer, is_wrong), answer)
        return Objective(loss, figures, moved, is_done=is_solved(s) & ~is_wrong & ~contradicts(moved.known, answer))

    def taught_move(self, s: State, answer: Tensor, is_wrong: Tensor) -> State:
        """Left to itself, a search is nearly always under a wrong guess, where there are no digits to learn."""
        # So after a while, a wrong board goes straight back to the one frame of its stack that is right
        wrong_moves = (s.wrong_moves + 1) * is_wrong
        returns = is_wrong & ((wrong_moves >= self.config.wrong_moves) | (s.conflict.sigmoid() > 0.98))
        frames = torch.arange(FRAMES, device=s.top.device)
        is_the_frame = ~contradicts(s.stack_known, answer[:, None]) & (frames <= s.top[:, None])  # (B, FRAMES)
        top = torch.where(returns, (frames * is_the_frame).amax(1), s.top)
        moved = self.move(s._replace(top=top, wrong_moves=wrong_moves * ~returns), goes_back=returns)

        # A coin decides whether a right board's guess is right, and going back at once turns a guess into its opposite
        has_guessed = (moved.guesses > s.guesses) & ~is_wrong
        should_be_wrong = self.draws(s)[:, -1] >= self.config.right_guesses
        return go_back(moved, has_guessed & (contradicts(moved.known, answer) != should_be_wrong))

    def blunder(self, s: State, answer: Tensor) -> State:
        """Without these, the network learns to ignore a plainly wrong digit, and "solves" impossible puzzles."""
        draws, is_a_blunder = self.draws(s), (answer < 0) & (s.known == 0)  # (B, 729)
        chance = torch.where(is_full(s), 4, 1) * self.config.blunders  # it matters most where a search may end
        who = (draws[:, -2] < chance) & is_a_blunder.any(1) & ~contradicts(s.known, answer)
        return guess(s, who, (draws * is_a_blunder).argmax(1))

    def configure_optimizers(self, settings: Any) -> list[dict[str, Any]]:
        """The inputs and the heads get AdamW, as embeddings do."""
        ends = [p for name, p in self.named_parameters() if name.startswith(("heads", "judge")) or "inject" in name]
        return [{"params": ends}]

    def flops(self, context: int, depth: int, backward: bool) -> float:
        return depth * 9 * token_flops(self, context, backward)  # a cell has nine pairs


def first_state(cells: Tensor, dim: int) -> State:
    """`cells` (B, 81, V) are one-hot: the blank, the nine digits, and the end of text."""
    require(cells.size(2) == 11, "this model reads Sudoku: boards of blanks and the digits 1 to 9")
    shown, B = cells[..., 1:10].to(torch.int8), len(cells)  # (B, 81, 9)
    known = (2 * shown - shown.amax(2, keepdim=True)).flatten(1)
    real = torch.promote_types(cells.dtype, torch.float32)
    h, zeros = cells.new_zeros(B, 81, 9 * dim, dtype=real), cells.new_zeros(B, dtype=torch.long)
    return State(
        h=h,
        known=known,
        logits=h.new_zeros(B, 81, 9),
        conflict=h.new_zeros(B),
        stack_h=h.half()[:, None].repeat(1, FRAMES, 1, 1),
        stack_known=known[:, None].repeat(1, FRAMES, 1),
        top=zeros,
        confidence=h.new_zeros(B),
        calm=zeros,
        guesses=zeros,
        wrong_moves=zeros,
    )


def guess(s: State, who: Tensor, pair: Tensor) -> State:
    """The boards `who` (B,) take `pair` (B,) to be true, and push the other case. A full stack forgets its top."""
    chosen = (F.one_hot(pair, 729) * who[:, None]).to(torch.int8)  # (B, 729)
    in_its_cell = F.one_hot(pair // 9, 81).repeat_interleave(9, 1).bool() & who[:, None]
    top = (s.top + who).clamp(max=FRAMES - 1)
    frame = who.nonzero()[:, 0], top[who]
    return s._replace(
        known=torch.where(in_its_cell, 2 * chosen - 1, s.known),  # just like a clue
        stack_h=s.stack_h.clone().index_put_(frame, s.h[who].half()),  # CUDA's autocast refuses index_put in float16
        stack_known=s.stack_known.index_put(frame, (s.known - chosen)[who]),
        top=top,
        guesses=s.guesses + who,
    )


def go_back(s: State, who: Tensor) -> State:
    """The boards `who` (B,) pop their latest frame."""
    frame = torch.arange(len(who), device=who.device), s.top
    return s._replace(
        h=torch.where(who[:, None, None], s.stack_h[frame], s.h),
        known=torch.where(who[:, None], s.stack_known[frame], s.known),
        top=(s.top - who.long()).clamp(min=0),
    )


def is_full(s: State) -> Tensor:
    return s.logits.softmax(-1).amax(-1).amin(1) > SURE


def is_solved(s: State) -> Tensor:
    """(B,) in the network's own opinion."""
    return s.calm >= CALM_LOOPS


def contradicts(known: Tensor, answer: Tensor) -> Tensor:
    return (known == -answer).any(-1)

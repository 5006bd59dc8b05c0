"""Draw how a run of config/prosqa.py follows a long chain, beside its accuracy and that of an untied control.

python bench/reason.py RUN UNTIED_RUN [--out=reason.png] [--story=story.txt]

Each row of the picture is a sentence of the chain, and each column a loop. A cell is the probability that the model,
after so many loops, gives to the right answer about that sentence's kind, when the other option is its mirror image.
"""

import argparse
import re
from pathlib import Path
from random import Random
from typing import Any

import torch
from common import score
from matplotlib.figure import Figure

import looplab
from support.data.word_tokenizer import numbered
from tasks import prosqa

HOPS, LOOPS = 20, 24
TRIED_HOPS, FEW_LOOPS, MANY_LOOPS = "2,5,6,7,8,10,12,16,20,30", 8, 36
BLUE, ORANGE = "#0072B2", "#D55E00"


def chain_to(kind: str, story: str) -> list[str]:
    """The shortest, from a person."""
    edges = re.findall(r"(\w+) is a (\w+)\.", story)
    chains = [[kind]]
    for chain in chains:
        if chain[0][0].isupper():
            return chain
        chains += [[a, *chain] for a, b in edges if b == chain[0] and not any(a == other[0] for other in chains)]
    raise ValueError(f"no one is a {kind}")


@torch.no_grad()
def beliefs(run: str, story: str, chain: list[str], twins: list[str]) -> torch.Tensor:
    """(hops, loops), as the mean over both orders of the options."""
    model, tokenizer = looplab.load(run, device="cpu")
    person, rows = chain[0], []
    for kind, twin in zip(chain[1:], twins[1:], strict=True):
        both = []
        for first, second in (kind, twin), (twin, kind):
            question, answer = f"Is {person} a {first} or {second}?", f"{person} is a {kind}."
            example = tokenizer.example(numbered(f"{story} {question}", answer, tokenizer.names))
            both.append(model.trace(example.inputs, LOOPS).logits[:, 0, -1].softmax(-1)[:, example.targets[-1]])
        rows.append(sum(both) / 2)
    return torch.stack(rows)


def draw_chain(chain: list[str], believed: torch.Tensor, n_sentences: int, axes: Any) -> None:
    cells = axes.imshow(
        believed, cmap="RdBu", vmin=0, vmax=1, aspect="auto", extent=(0.5, LOOPS + 0.5, HOPS - 0.5, -0.5)
    )
    sentences = [f"{'Every ' * (i > 0)}{chain[i]} is a {chain[i + 1]}." for i in range(HOPS)]
    axes.set_yticks(range(HOPS), sentences, size=8)
    axes.set(xlabel="loops", xticks=[1, *range(4, LOOPS + 1, 4)])
    axes.set_title(f"One chain among {n_sentences} sentences. Each row asks if {chain[0]} is of its kind", size=10)
    axes.figure.colorbar(cells, label="the model's probability of the right answer")


def draw_accuracy(run: str, untied: str, axes: Any) -> None:
    problems = f"--difficulty={TRIED_HOPS}", "--limit=96"
    looped = score(run, *problems, f"--n_loops={FEW_LOOPS},{MANY_LOOPS}")
    curves = {
        f"looped, {MANY_LOOPS} loops": ([line for line in looped if line["n_loops"] == MANY_LOOPS], BLUE, "-"),
        f"the same, {FEW_LOOPS} loops": ([line for line in looped if line["n_loops"] == FEW_LOOPS], BLUE, ":"),
        "untied, 12 pairs of blocks": (score(untied, *problems), ORANGE, "-"),
    }
    for label, (lines, colour, dashes) in curves.items():
        hops, solved = ([line[key] for line in lines] for key in ("difficulty", "exact_match"))
        axes.plot(hops, solved, dashes, color=colour, linewidth=2.5, zorder=2 + (colour == BLUE), label=label)
        print(f"{label:>28}:", *(f"{share:.2f} at {n}," for n, share in zip(hops, solved, strict=True)))
    axes.axvspan(0, 5, color="0.92", label="the hops of training")
    axes.set(xlabel="hops", ylabel="problems solved (chance is 0.5)", xlim=0, ylim=(0.3, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", bbox_to_anchor=(1, 0.68), frameon=False, fontsize=9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("untied")
    parser.add_argument("--out", default="reason.png")
    parser.add_argument("--story", type=Path, help="also write the problem to this file")
    options = parser.parse_args()

    problem, answer, _ = prosqa(HOPS, Random(0))
    story, _, question = problem.rpartition(" Is ")
    right = answer.removesuffix(".").split()[-1]
    [wrong] = set(re.findall(r"\w+pus", question)) - {right}
    chain = chain_to(right, story)
    if options.story:
        options.story.write_text(problem)

    figure = Figure((11, 4.2), layout="constrained")
    left, beside = figure.subplots(1, 2, width_ratios=[5, 4])
    draw_chain(chain, beliefs(options.run, story, chain, chain_to(wrong, story)), story.count("."), left)
    draw_accuracy(options.run, options.untied, beside)
    figure.savefig(options.out, dpi=110)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()

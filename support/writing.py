"""exact_match on a task whose targets are fed back, as in a chain of thought: of what the model writes by itself."""

from support.aliases import Model
from support.data.sequences import NO_TARGET, Sequences
from support.data.tokenizer import Tokenizer
from support.generate import Decoding, complete_all
from support.hardware import World


def exact_match(
    model: Model, problems: Sequences, tokenizer: Tokenizer, world: World, micro_batch: int, n_loops: int
) -> float:
    """It may write twice as much as the targets, and must end as they do."""
    mine = [problems[i] for i in range(world.rank, len(problems), world.size)]
    prompts = [each.inputs[: (each.targets == NO_TARGET).sum() + 1].tolist() for each in mine]
    targets = [each.targets[each.targets != NO_TARGET] for each in mine]  # each ends with end-of-text
    how = Decoding(2 * max(map(len, targets), default=0), n_loops=n_loops)

    # The ranks write for unequally long, so FSDP has to gather all the weights first
    sharded = [module for module in model.modules() if hasattr(module, "unshard")]
    for module in sharded:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    written = complete_all(model, tokenizer, prompts, how, micro_batch) if mine else []
    for module in sharded:
        module.set_reshard_after_forward(module is not model, recurse=False)
        module.reshard()

    n_right = 0
    for problem, wanted, said in zip(mine, targets, written, strict=True):
        answer = tokenizer.decode(wanted[-problem.answer_length :])
        is_right = said.text.endswith(answer) if problem.answer_length < len(wanted) else said.text == answer
        n_right += is_right and not said.cut_off and len(said.depths) <= 2 * len(wanted)
    return sum(world.gather(n_right)) / len(problems)

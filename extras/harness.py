"""Our models as lm-eval sees a language model. Imported only when tasks are asked for."""

import contextlib
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from extras.chat.rendering import Chat
from extras.chat.templates import Rejected
from model import LanguageModel
from support.data.tokenizer import Tokenizer
from support.errors import UserError, blaming, note
from support.generate import Decoding, complete_all, context_of
from support.hardware import World


@dataclass
class Asked:
    """The options of eval.py that bear on lm-eval's tasks."""

    tasks: tuple[str, ...]
    limit: int | None
    seq_len: int | None
    chat: bool
    chat_template_kwargs: dict[str, Any] | None
    max_new_tokens: int | None
    micro_batch: int | None
    seed: int


class _Harness(TemplateLM):
    tokenizer_name = "looplab"  # lm-eval asks for it in chats, to name a cache that we don't use

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, world: World, s: Asked, n_loops: int) -> None:
        super().__init__()
        self._model, self._tokenizer, self._world, self._s, self._n_loops = model, tokenizer, world, s, n_loops
        self._context = s.seq_len or context_of(model)
        self._chat = Chat(tokenizer, variables=s.chat_template_kwargs) if s.chat else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        assert self._chat
        return self._chat.prompt_text(chat_history, goes_on=not add_generation_prompt)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.start()[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if self._chat:  # the template has spelled out the special tokens, BOS among them
            return self._chat.tokenize(string).ids
        bos = [] if self._tokenizer.bos is None or add_special_tokens is False else [self._tokenizer.bos]
        return bos + self._tokenizer.encode(string).tolist()

    @torch.inference_mode()
    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        world, size, limit = self._world, self._s.micro_batch or 4, self._context
        rows = [(torch.tensor((context + ending)[-limit - 1 :]), len(ending)) for _, context, ending in requests]
        if any(n > limit for _, n in rows):
            raise UserError(f"a task has an answer of more tokens than the context of {limit}; raise seq_len")
        order, scores = sorted(range(len(rows)), key=lambda i: -len(rows[i][0])), {}
        for start in tqdm(range(0, len(order), size), "scoring", disable=disable_tqdm, delay=2):
            batch = order[start : start + size]
            inputs = pad_sequence([rows[i][0][:-1] for i in batch], batch_first=True).to(world.device)
            first = min(len(rows[i][0]) - 1 - rows[i][1] for i in batch)  # no logits are needed before this position
            with world.autocast():
                logits = self._model.logits(inputs, self._n_loops, last=inputs.size(1) - first)[0]
            for i, row in zip(batch, logits, strict=True):
                ids, n = rows[i]
                log_p, ending = row[: len(ids) - 1 - first][-n:].log_softmax(-1).cpu(), ids[-n:]
                scores[i] = float(log_p.gather(1, ending[:, None]).sum()), torch.equal(log_p.argmax(-1), ending)
        return [scores[i] for i in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.eot_token_id, self._context, 1)
            parts = self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for w in windows], disable_tqdm=True)
            totals.append(sum(log_p for log_p, _ in parts))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        for options, alike in itertools.groupby(requests, key=lambda request: request.args[1]):  # a task's
            how = self._decoding(normalize_gen_kwargs(options))
            prompts = [self.tok_encode(request.args[0]) or [self.eot_token_id] for request in alike]
            prompts = self._with_room(prompts, how.max_new_tokens)
            with self._world.autocast():
                answers = complete_all(self._model, self._tokenizer, prompts, how, self._s.micro_batch or 4)
            texts += [answer.text for answer in answers]
        return texts

    def _with_room(self, prompts: list[list[int]], for_the_answer: int) -> list[list[int]]:
        """As in lm-eval's own back end, a prompt loses its beginning so that the longest answer fits after it."""
        if (room := self._context - for_the_answer) <= 0:
            note(f"an answer of {for_the_answer:,} tokens leaves no room for a prompt; give a lower max_new_tokens")
            return prompts
        if too_long := sum(len(prompt) > room for prompt in prompts):
            note(f"{too_long:,} prompts are cut to their last {room:,} tokens, to leave room for the answer")
        return [prompt[-room:] for prompt in prompts]

    def _decoding(self, options: Any) -> Decoding:
        temperature = options.get("temperature", 1.0) if options["do_sample"] else 0
        return Decoding(
            self._s.max_new_tokens or options["max_gen_toks"],
            temperature,
            top_k=options.get("top_k", 0),
            top_p=options.get("top_p", 1.0),
            n_loops=self._n_loops,
            until=options["until"],
            spells_special=False,
            continues_prompt=False,
        )


def run_tasks(model: LanguageModel, tokenizer: Tokenizer, world: World, s: Asked, n_loops: int) -> dict[str, Any]:
    """What lm-eval returns: the metrics of each task are under "results"."""
    manager = TaskManager(include_defaults=not all(Path(task).is_file() for task in s.tasks))
    if unknown := [task for task in s.tasks if task not in manager.all_tasks and not Path(task).is_file()]:
        raise UserError(f"tasks: lm-eval has no task {unknown[0]}; `lm-eval ls tasks` lists them")
    harness = _Harness(model, tokenizer, world, s, n_loops)
    options = {"limit": s.limit, "bootstrap_iters": 1000, "apply_chat_template": s.chat, "torch_random_seed": s.seed}
    with blaming("the chat template refuses a task's conversation: ", Rejected), contextlib.redirect_stdout(sys.stderr):
        return lm_eval.simple_evaluate(harness, tasks=list(s.tasks), task_manager=manager, **options)

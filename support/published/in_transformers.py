"""What transformers runs for an export of looplab: the model of the files beside this one, behind transformers' calls.

export.py copies this file as modeling_looplab.py, and makes its imports relative. looplab itself never imports it.
"""

import copy
import dataclasses
from contextlib import nullcontext
from typing import Any, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from model import KVCache
from model import Transformer as Model  # export.py names the model's own class here

_NO_BEARING = ("return_dict", "position_ids", "cache_position", "token_type_ids", "num_items_in_batch")


class LooplabConfig(PretrainedConfig):
    model_type = "looplab"

    def __init__(self, model_keys: dict[str, Any] | None = None, n_loops: int = 1, seed: int = 0, **more: Any) -> None:
        self.model_keys = model_keys  # looplab's config
        self.n_loops = n_loops  # the depth of a call that names none
        self.seed = seed  # of any random tensors that are built again, and not stored
        super().__init__(**more)


class _Past:
    """A cache for all the sequences; or one for each, if some are padded, so that the model never meets padding."""

    is_compileable = False

    def __init__(self, caches: int) -> None:
        self.caches = [KVCache() for _ in range(caches)]
        self.length = 0  # with the padding

    def get_seq_length(self, *_: Any) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        """For beam search."""
        if len(self.caches) > 1:
            self.caches = [_copy(self.caches[row]) for row in rows.tolist()]
            return
        for layer in self.caches[0].layers.values():
            layer.buffers = tuple(buffer[rows] for buffer in layer.buffers)


def _copy(cache: KVCache) -> KVCache:
    new = KVCache()
    new.length = cache.length
    new.layers.update({key: copy.deepcopy(layer) for key, layer in cache.layers.items()})
    return new


class LooplabForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LooplabConfig

    def __init__(self, config: LooplabConfig) -> None:
        super().__init__(config)
        schema, keys = get_type_hints(Model.__init__)["config"], config.model_keys or {}
        ours = schema(**{field.name: keys[field.name] for field in dataclasses.fields(schema) if field.init})
        # transformers builds on the meta device, and loads what is stored. Tensors that are not must be computed.
        on_meta = torch.get_default_device().type == "meta"
        with torch.random.fork_rng(devices=[]), torch.device("cpu") if on_meta else nullcontext():
            torch.default_generator.manual_seed(config.seed)
            self.model = Model(ours)
        stored = self.model.state_dict()
        self._computed = {name: buffer for name, buffer in self.model.named_buffers() if name not in stored}
        self.post_init()
        self._keep_in_fp32_modules_strict = {"selection_bias"}  # not sooner: transformers 4 wants such a module

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: _Past | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        n_loops: int | None = None,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> Any:
        _refuse_unused(others, is_masked=attention_mask is not None)
        n_loops = self.config.n_loops if n_loops is None else n_loops
        self.model.check_depth(n_loops)
        B, T = input_ids.shape
        real = torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask[:, -T:].bool()
        past = past_key_values or (_Past(1 if real.all() else B) if use_cache else None)
        caches: list[Any] = past.caches if past else [None] * (1 if real.all() else B)

        if len(caches) == 1 and real.all():
            logits = self.model.logits(input_ids, n_loops, caches[0], last=logits_to_keep)[0]
        else:
            logits = torch.zeros(B, T, len(self.model.head), device=input_ids.device)
            for row, ids, is_real, cache in zip(range(B), input_ids, real, caches, strict=True):
                if is_real.any():
                    logits[row, is_real] = self.model.logits(ids[is_real][None], n_loops, cache)[0][0]
            logits = logits[:, -logits_to_keep:]
        if past:
            past.length += T
        loss = None
        if labels is not None:
            total = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
            loss = total / (others.get("num_items_in_batch") or (labels[:, 1:] >= 0).sum())
        out = CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=past)
        return out.to_tuple() if others.get("return_dict") is False else out

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, past_key_values: _Past | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kept = {key: kwargs.get(key) for key in ("attention_mask", "use_cache", "n_loops")}
        new_ids = input_ids[:, past_key_values.length if past_key_values else 0 :]
        return kept | {"input_ids": new_ids, "past_key_values": past_key_values, "logits_to_keep": 1}

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.model.embed_tokens

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The model has done that itself, but transformers replaces the buffers that are not stored with empty ones."""
        for name, value in self._computed.items() if module is self.model else ():
            self.model.get_buffer(name).copy_(value)


def _refuse_unused(arguments: dict[str, Any], is_masked: bool) -> None:
    positions = arguments.get("position_ids")
    if positions is not None and not is_masked and (positions.diff() != 1).any():
        raise ValueError("position_ids that restart are not implemented; pad the sequences, and give an attention_mask")
    for name, value in arguments.items():
        if name not in _NO_BEARING and value is not None and value is not False:
            raise ValueError(f"{name} is not implemented; model.model.trace(input_ids) gives the states of each loop")

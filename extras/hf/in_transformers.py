"""What transformers runs for an export of looplab: the model of the files beside this one, behind transformers' calls.

export.py copies this file as modeling_looplab.py, and makes its imports relative. looplab itself never imports it.
"""

import dataclasses
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from extras.hf.unpadding import Unpadded
from model import Hidden
from model import Transformer as Model  # export.py names the model's own classes here
from model import TransformerConfig as Config
from support.cache import KVCache
from support.cache_batching import cache_agrees, ignores_padding, rewind_each, select
from support.errors import require
from support.kernels import autocast_for, upcast
from support.shrinking import h_of
from support.tracing import kept_once_stopped

_OPTIONS = {field.name for field in dataclasses.fields(Config) if field.metadata.get("key", True)} - {"n_loops"}
_CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"  # as of version 4
_Writer = tuple[weakref.ref[nn.Module], int]  # of a cache: the model, and its depth
_NOT_FOR_THE_MODEL = ("num_items_in_batch", "tokenizer", "assistant_tokenizer")  # transformers passes these along
_PACKED_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # from TRL's collator


class LooplabConfig(PretrainedConfig):
    model_type = "looplab"
    keys_to_ignore_at_inference: ClassVar = [_CACHE, "is_done"]
    num_hidden_layers = 1  # of transformers' cache, whose one layer holds the whole of ours
    use_cache = True
    pad_token_id = None

    def __init__(self, model_keys: dict[str, Any] | None = None, n_loops: int = 1, seed: int = 0, **more: Any) -> None:
        self.model_keys = model_keys  # looplab's config
        self.n_loops = n_loops  # the depth of a call that names none
        self.seed = seed  # of any random tensors that are built again, and not stored
        super().__init__(**more)
        self.tie_word_embeddings = (model_keys or {}).get("tie_embeddings", False)

    @classmethod
    def from_dict(cls, stored: dict[str, Any], **given: Any) -> Any:
        """transformers would drop our options. They wait as attributes, until the model is built and takes them off."""
        options = {name: given.pop(name) for name in _OPTIONS & given.keys()}
        return super().from_dict(stored | options, **given)


class _Past(DynamicLayer):
    """Our cache as a layer of transformers' own, through which beam search and assisted decoding reach it."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.ours = KVCache()
        self.real = torch.zeros(0, 0, dtype=torch.bool)  # (B, S) the attention mask so far; ours has only these tokens
        self.writer: _Writer | None = None

    def get_seq_length(self, *_: Any) -> int:
        return self.real.size(1)

    @contextmanager
    def writing(self, layout: Unpadded) -> Iterator[KVCache]:
        """A pass that fails leaves our cache half written. It then has no writer, and is refused."""
        writer, self.writer = self.writer, None
        yield self.ours
        rewind_each(self.ours, layout.padding, layout.real_so_far.device)
        self.real, self.writer = layout.real_so_far, writer

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError("this cache holds a looplab model's past, so no other model can write to it")

    def crop(self, length: int) -> None:
        """A negative length counts from the end."""
        if length and self.real.numel():
            rewind_each(self.ours, self.real[:, length:].sum(1).tolist(), self.real.device)
            self.real = self.real[:, :length]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.real.numel():
            rows = torch.arange(len(self.real), device=self.real.device)[indices]
            self.ours, self.real = select(self.ours, rows.tolist()), self.real[rows]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


def _past_in(cache: Any, writer: _Writer) -> _Past:
    is_plain = type(cache) is DynamicCache and not cache.offloading
    require(is_plain, f"the cache must be a DynamicCache that is not offloaded, but is a {type(cache).__name__}")
    if cache.get_seq_length() == 0:
        cache.layers = [_Past()]
        cache.layers[0].writer = writer
    past = cache.layers[0]
    is_ours = getattr(past, "writer", None) == writer
    require(is_ours, "the cache was filled by another model, or at another n_loops, or by a call that failed")
    return past


def _built(config: Any, seed: int) -> Any:
    """transformers builds on the meta device, and loads what is stored. Tensors that are not must be computed."""
    on_meta = torch.get_default_device().type == "meta"
    with torch.random.fork_rng(devices=[]), torch.device("cpu") if on_meta else nullcontext():
        torch.default_generator.manual_seed(seed)
        return Model(config)


def _model_of(config: LooplabConfig, options: dict[str, Any]) -> Any:
    """With `options`, such as act_threshold, which `config` then keeps."""
    keys = (config.model_keys or {}) | {"vocab_size": config.vocab_size}  # which resize_token_embeddings changes
    fields = [field.name for field in dataclasses.fields(Config) if field.init]
    trained = Config(**{name: keys[name] for name in fields if name in keys})
    options = {name: config.__dict__.pop(name) for name in _OPTIONS & vars(config).keys()} | options
    if not options:
        return _built(trained, config.seed)
    require(options.keys() <= _OPTIONS, f"this model has no option {', '.join(sorted(options.keys() - _OPTIONS))}")
    stored = {name: tensor.shape for name, tensor in _built(trained, config.seed).state_dict().items()}
    model = _built(trained.with_keys(**options), config.seed)
    needed = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name, _ in sorted(stored.items() ^ needed.items()):
        may_go_unused = name not in needed and any(part in name for part in trained.optional_tensors)
        require(may_go_unused, f"{options} would change the tensor {name}")
    config.model_keys = dataclasses.asdict(model.config)
    return model


class _Looplab(PreTrainedModel):
    """Both classes hold the whole of our model as `model`, so their tensors have the same names."""

    config_class = LooplabConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: LooplabConfig, _shared: nn.Module | None = None, **options: Any) -> None:
        super().__init__(config)
        model: Any = _shared or _model_of(config, options)
        self.model = model
        vars(self.model).setdefault("gradient_checkpointing", False)  # transformers sets it wherever it finds it
        stored = self.model.state_dict()
        self._computed = {name: buffer for name, buffer in self.model.named_buffers() if name not in stored}
        self._keys_to_ignore_on_load_unexpected = list(model.config.optional_tensors)
        if not _shared:
            self.post_init()
        self._keep_in_fp32_modules_strict = {"selection_bias"}  # not sooner: transformers 4 wants such a module

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """vLLM asks this, and would otherwise take its own attention and cache to be in use."""
        return False

    def _init_weights(self, module: nn.Module) -> None:
        """The model has done that itself, but transformers replaces the buffers that are not stored with empty ones."""
        if module is self.model:
            for name, value in self._computed.items():
                self.model.get_buffer(name).copy_(value)

    def tie_weights(self, *_: Any, **__: Any) -> None:
        """A tied model has just one matrix, so there is nothing left to tie."""

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.model.embed_tokens, self.model.config.vocab_size = embeddings, len(embeddings.weight)

    @cached_property
    def _obeys_masks(self) -> bool:
        return ignores_padding(self.model, self.config.n_loops)

    @cached_property
    def _cache_agrees(self) -> bool:
        return self.model.config.can_decode() and cache_agrees(self.model, self.config.n_loops)

    @cached_property
    def _halts(self) -> bool:
        """A cache switches `is_done` off, so such a model makes none unless it is asked to."""
        model, device = self.model, self.model.head.device
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")), autocast_for(model.head):
            x, pos = model.embed(torch.zeros(1, 1, dtype=torch.long, device=device))
            return model.has_shared_loop() and bool(model.recurrence(x, pos, None).is_done)

    def _read(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        n_loops: int | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> tuple[Tensor, dict[str, Any], Tensor | None]:
        """The final states (B, T, C), which are 0 at padding; the cache and the loops' states; and `is_done`."""
        model, n_loops = self.model, self.config.n_loops if n_loops is None else n_loops
        model.check_depth(n_loops)
        require(model.lm_head or not model.head.is_meta, "a model with a tied head can't be offloaded")
        require((input_ids is None) != (inputs_embeds is None), "give either input_ids or inputs_embeds")
        require(cache is None or past_key_values is None, "give either cache or past_key_values")
        inputs: Any = inputs_embeds if input_ids is None else input_ids
        cache, writer = past_key_values if cache is None else cache, (weakref.ref(model), n_loops)
        cached = None if cache is None else _past_in(cache, writer).real

        # The model never meets padding before a real token, nor a position other than the count of those before it
        layout = Unpadded(inputs, attention_mask, position_ids, cached, is_relative=not model.overrides("embed"))
        require(layout.is_whole or model.config.causal, "with causal=False, the sequences must be equally long")
        _refuse_unused(self.config, others, layout)
        recomputes = model.gradient_checkpointing and model.training and torch.is_grad_enabled()
        cache = self._cache_to_use(cache, use_cache, layout, recomputes)
        past = None if cache is None else _past_in(cache, writer)
        if layout.is_packed or (past and isinstance(past.ours.length, Tensor)):
            require(self._obeys_masks, "this model's attention does not pass pos.mask on: pad, and set use_cache=False")
        for block in model.blocks():
            block.checkpointed = recomputes

        with_loops = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        with past.writing(layout) if past else nullcontext() as ours:
            states, is_done = self._states(layout.to_model(inputs), layout.cu_seqlens, ours, n_loops, with_loops)
        states = [layout.from_model(state) for state in states]
        return states[-1], {_CACHE: cache, "hidden_states": tuple(states) if with_loops else None}, is_done

    def _cache_to_use(self, given: Any, use_cache: bool | None, layout: Unpadded, recomputes: bool) -> Any:
        can_cache = self.model.config.can_decode() and not layout.is_packed
        is_asked_for = given is not None or use_cache
        require(can_cache or not is_asked_for, "packed examples and boards can't be cached: set use_cache=False")
        require(given is None or not recomputes, "a cache can't be used with gradient checkpointing")
        if use_cache is None and can_cache:
            use_cache = self.config.use_cache and not (self.model.training or torch.jit.is_tracing() or self._halts)
        return DynamicCache() if given is None and use_cache and can_cache and not recomputes else given

    def _returned(self, out: Any, return_dict: bool | None) -> Any:
        return out if (self.config.return_dict if return_dict is None else return_dict) else out.to_tuple()

    def _states(
        self, inputs: Tensor, cu_seqlens: Tensor | None, cache: KVCache | None, n_loops: int, with_loops: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """If asked for, the embeddings and the state after each loop; and then what the head reads. Also is_done."""
        model = self.model
        if model.overrides("logits"):
            is_plain = inputs.ndim == 2 and cu_seqlens is None and not with_loops and isinstance(self, GenerationMixin)
            require(is_plain, "this model computes its own logits, so it can only go from input_ids to those")
            return [model.logits(inputs, n_loops, cache)[0]], None
        with autocast_for(model.head), ExitStack() as hooks:
            tokens = inputs
            if inputs.ndim == 3:  # they take the place of the table's output, to which GPT-2 then adds its positions
                hooks.enter_context(model.embed_tokens.register_forward_hook(lambda *_: inputs))
                tokens = inputs.new_zeros(inputs.shape[:2], dtype=torch.long)
            x, pos = model.embed(tokens, cache, cu_seqlens)
            if with_loops:
                out, earlier = _hidden_and_states(model, x, pos, n_loops, cache)
            else:
                out, earlier = model.hidden(x, pos, [n_loops] * len(x), cache), []
            return [*earlier, model.norm(out.states).to(model.head.dtype)], out.is_done


def _hidden_and_states(model: Any, x: Tensor, pos: Any, n_loops: int, cache: Any) -> tuple[Any, list[Tensor]]:
    """What `hidden` returns; and the embeddings, and h after each loop."""
    require(not model.overrides("hidden"), "this model has no states to show, since it does not run the shared loop")
    finish = []

    def without_the_coda(recurrence: Any) -> Any:
        """No loop is run a second time as the last one, either: both would write to the cache."""
        finish.append(recurrence.finish)
        return recurrence._replace(
            step=lambda state, loop: recurrence.step(state, dataclasses.replace(loop, read=set())),
            finish=lambda state: Hidden(h_of(state)),
        )

    outputs = model.loop_outputs(x, pos, [n_loops] * len(x), cache, range(1, n_loops), without_the_coda)
    out, hs = finish[0](outputs[-1].loop_state), [each.states for each in outputs]
    hs = hs if out.depth is None else kept_once_stopped(hs, out.depth)
    return out._replace(is_done=outputs[-1].is_done), [x, *hs]


class LooplabModel(_Looplab):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        states, more, _ = self._read(input_ids, attention_mask, position_ids, **others)
        return self._returned(BaseModelOutputWithPast(last_hidden_state=states, **more), return_dict)


@dataclasses.dataclass
class _Output(CausalLMOutputWithPast):
    is_done: Tensor | None = None  # (B,) of a model that can tell, such as the Sudoku search


class _TiedHead(nn.Linear):
    """transformers, TRL and PEFT expect a layer here. It has no tensor of its own, so the files have no second copy."""

    weight: Any = property(lambda self: self._model.head)
    bias: Any = None
    _model: Any

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        vars(self)["_model"] = model
        self.out_features, self.in_features = self.weight.shape

    def forward(self, states: Tensor) -> Tensor:
        return self._model.apply_head(states)

    def __deepcopy__(self, copies: dict[int, Any]) -> "_TiedHead":
        """Copied on its own, as by PEFT's modules_to_save, it stays the head of the same model."""
        return _TiedHead(copies.get(id(self._model), self._model))


class LooplabForCausalLM(_Looplab, GenerationMixin):
    def __init__(self, config: LooplabConfig, **options: Any) -> None:
        super().__init__(config, **options)
        if self.model.lm_head is None:
            self.lm_head = _TiedHead(self.model)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        n_loops: int | None = None,
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Any = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        for_loss = {name: others.pop(name, None) for name in ("num_items_in_batch", "shift_labels")}
        others |= {"past_key_values": past_key_values, "cache": cache, "use_cache": use_cache, "n_loops": n_loops}
        states, more, is_done = self._read(input_ids, attention_mask, position_ids, inputs_embeds, **others)
        states = states[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        logits = states if self.model.overrides("logits") else upcast(self.get_output_embeddings()(states))
        has_labels = labels is not None or for_loss["shift_labels"] is not None
        loss = self.loss_function(logits, labels, logits.size(-1), **for_loss) if has_labels else None
        return self._returned(_Output(loss=loss, logits=logits, is_done=is_done, **more), return_dict)

    def get_output_embeddings(self) -> nn.Module:
        return self.model.lm_head or self.lm_head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        if self.model.lm_head:
            self.model.lm_head = head
        else:
            is_tied = head.bias is None and torch.equal(head.weight, self.model.head)
            require(is_tied, "this model's head is its embedding matrix: use set_input_embeddings")

    @cached_property
    def base_model(self) -> LooplabModel:
        """The same model without its head. It is no submodule, or every tensor would have two names."""
        return LooplabModel(self.config, self.model)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """If a generation config has n_loops, transformers puts the argument there, where the model can't see it."""
        settings, for_model = super()._prepare_generation_config(*args, **kwargs)
        given = (
            for_model.get("n_loops"),
            *(getattr(each, "n_loops", None) for each in (settings, self.generation_config)),
        )
        for_model["n_loops"] = next((n_loops for n_loops in given if n_loops is not None), None)
        mask = for_model.get("attention_mask")
        if not self._cache_agrees or (mask is not None and not mask.all() and not self._obeys_masks):
            settings.use_cache = False
        return settings, for_model


# Trainer shifts the labels for label smoothing only if it finds the class's name here
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[LooplabConfig.model_type] = LooplabForCausalLM.__name__


class _NotForTRL(LooplabModel):
    def forward(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "train this model with Trainer, and not with TRL, which shifts labels. AutoModel gives its states"
        )


class LooplabForMaskedLM(LooplabForCausalLM):
    """For boards and tasks, whose answers stand under their inputs. By this name, transformers shifts no labels."""

    def generate(self, *_: Any, **__: Any) -> Any:
        raise ValueError("this model answers in one forward pass, and does not generate: take its logits' argmax")

    @cached_property
    def base_model(self) -> LooplabModel:
        """TRL calls this, and takes the loss itself."""
        return _NotForTRL(self.config, self.model)


def _refuse_unused(config: LooplabConfig, arguments: dict[str, Any], layout: Unpadded) -> None:
    late = ", ".join(sorted(_OPTIONS & vars(config).keys()))
    require(not late, f"{late} can't be changed once the model is built; give it to from_pretrained")
    if (columns := arguments.pop("cache_position", None)) is not None:
        follows = columns.tolist() == list(range(layout.n_cached, layout.real_so_far.size(1)))
        require(follows, f"cache_position must go on from the {layout.n_cached} positions that the cache holds")
    if (ends := arguments.get("cu_seq_lens_q")) is not None:
        agree = ends.unique_consecutive().tolist() == layout.boundaries()
        require(agree, "cu_seq_lens_q must mark the examples that position_ids do")
        arguments = {name: value for name, value in arguments.items() if name not in _PACKED_FOR_FLASH}
    require(not config.output_attentions, "output_attentions is not implemented")
    if (types := arguments.pop("token_type_ids", None)) is not None:
        require(not types.any(), "token_type_ids other than 0 are not implemented")
    for name, value in arguments.items():
        require(value is None or value is False or name in _NOT_FOR_THE_MODEL, f"{name} is not implemented")

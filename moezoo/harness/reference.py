"""The reference model, run with one layer's weights in memory at a time, and one expert's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moezoo.harness.weights import Weights
from moezoo.layers import Experts
from moezoo.loaders.plan import build

CHOOSERS = ("self_attn.indexer", "mlp.router")
NEAR_TIE = 1e-4  # a gap between two scores, relative to the largest
BAND_ROWS = 4096  # of the head, held at a time
# From the names that many of transformers' models use to ours. A family's own renames come first.
RENAMES = [
    ("block_sparse_moe", "mlp"),
    ("feed_forward", "mlp"),
    ("gate.e_score_correction_bias", "router.selection_bias"),
    ("mlp.gate", "mlp.router"),
]


@dataclass
class Trace:
    """One block's pass through the reference."""

    block_input: Tensor
    block_output: Any = None
    inputs: dict[str, tuple] = field(default_factory=dict)  # by part
    outputs: dict[str, Any] = field(default_factory=dict)  # by part; a router's is (ids, weights)
    fragile: dict[str, Tensor] = field(default_factory=dict)  # by chooser: the tokens whose choice is nearly tied


class Reference:
    """Our torch backend. `StockReference` adapts the same procedure to transformers' modules."""

    description = "moezoo's torch backend in float32 (transformers cannot run this model)"
    around: Any = nullcontext

    def __init__(self, weights: Weights, config: Any) -> None:
        self.weights = weights
        self.declared = weights.checkpoint.family.reference
        self.model: Any = build(weights.checkpoint.family, config, weights.checkpoint.config_path)
        self.decoder = self.model.model

    def our_name(self, name: str) -> str:
        return name

    def outer(self, decoder: nn.Module, name: str) -> Any:
        """The module beside the blocks that has this name in our decoder."""
        return {self.our_name(f"model.{path}"): child for path, child in decoder.named_children()}[f"model.{name}"]

    def logits(self, ids: Tensor) -> Tensor:
        step = self.decoder.new_step(torch.arange(ids.shape[1])[None])
        step.token_ids = ids
        head = self.model.lm_head
        return head.capped(self.head(self.decoder(self.embed(ids), step, None) * head.scale))

    def embed(self, ids: Tensor) -> Tensor:
        rows = self.weights.items["model.embed_tokens.weight"].shape[0]
        table = partial(self.weights.get, "model.embed_tokens.weight")
        embeddings = torch.empty(*ids.shape, self.weights.network.lm_head.shape[1])
        with self.around("model.embed_tokens"):
            for band in torch.arange(rows).split(BAND_ROWS):
                inside = (ids >= band[0]) & (ids <= band[-1])
                if inside.any():
                    embeddings[inside] = table(rows=band)[ids[inside] - band[0]]
        return embeddings * self.weights.network.model.embed_tokens.scale

    def head(self, hidden: Tensor) -> Tensor:
        bands = torch.arange(self.weights.network.lm_head.shape[0]).split(BAND_ROWS)
        with self.around("lm_head"):
            return torch.cat([hidden @ self.weights.get("lm_head.weight", rows=band).T for band in bands], -1)

    def fill(self, module: nn.Module, prefix: str) -> None:
        """Loads the module's weights, except its experts'."""
        for path, child in module.named_modules():
            if path.rpartition(".")[2] == "experts":
                child.forward = partial(self.run_experts, child, self.our_name(f"{prefix}.{path}"))
            elif ".experts." not in f".{path}":
                for attribute, tensor in (child._parameters | child._buffers).items():
                    if tensor is not None and attribute not in child._non_persistent_buffers_set:
                        value = self.tensor(self.our_name(".".join(filter(None, (prefix, path, attribute)))))
                        setattr(child, attribute, nn.Parameter(value) if attribute in child._parameters else value)

    def tensor(self, name: str) -> Tensor:
        return self.weights.get(name)

    def run_experts(self, module: Any, path: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tensors = self.expert_tensors(path, expert)
            tokens, slots = torch.where(ids == expert)
            only = torch.zeros(len(tokens), 1, dtype=torch.long)
            out.index_add_(0, tokens, self.lone_expert(module, tensors)(x[tokens], only, weights[tokens, slots, None]))
        return out

    def expert_tensors(self, path: str, expert: int) -> dict[str, Tensor]:
        names = (f"{matrix}_proj.{tensor}" for matrix in ("gate", "up", "down") for tensor in ("weight", "bias"))
        stored = [name for name in names if f"{path}.{name}" in self.weights.items]
        return {name: self.weights.get(f"{path}.{name}", expert)[None] for name in stored}

    def lone_expert(self, module: Any, tensors: dict[str, Tensor]) -> Callable[..., Tensor]:
        _, inner, width = module.up_proj.shape
        bias, gated = "down_proj.bias" in tensors, "gate_proj.weight" in tensors
        with torch.device("meta"):
            lone = Experts(1, width, inner, bias=bias, activation=module.activation, gated=gated)
        lone.load_state_dict(tensors, assign=True)
        return lone

    def part_output(self, part: str, output: Any) -> Any:
        return output

    def run(
        self,
        ids: Tensor,
        around: Callable[[str], Any] = nullcontext,
        inspect: Callable[[int, Trace], None] = lambda *_: None,
    ) -> tuple[Tensor, Trace]:
        """Returns the logits, and the trace of the final norm.

        `around(name)` is a context that is open while the module of that name runs and `inspect` sees its trace.
        """
        with ExitStack() as hooks:
            for index, block in enumerate(self.decoder.layers):
                self._watch(block, f"model.layers.{index}", hooks, around, partial(inspect, index))
            for name in self.weights.exits:
                self._watch(self.outer(self.decoder, name), f"model.{name}", hooks, around, lambda _: None)
            traces: list[Trace] = []
            self._watch(self.outer(self.decoder, "norm"), "model.norm", hooks, around, traces.append)
            self.around = around
            return self.logits(ids), traces[0]

    def _watch(
        self, module: nn.Module, name: str, hooks: ExitStack, around: Any, inspect: Callable[[Trace], None]
    ) -> None:
        forward = module.forward

        def traced(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            trace = Trace(x)
            with around(name), ExitStack() as part_hooks:
                self.fill(module, name)
                for path, child in module.named_modules():
                    if (part := self.our_name(f"{name}.{path}").removeprefix(f"{name}.")) in self.declared.parts:
                        part_hooks.enter_context(self._recording(child, part, trace))
                out = forward(x, *args, **kwargs)
                trace.block_output = out[0] if isinstance(out, tuple) else out
                for parameter_owner in module.modules():
                    _release(parameter_owner)
                inspect(trace)
            return out

        module.forward = traced
        hooks.callback(delattr, module, "forward")

    @contextmanager
    def _recording(self, module: nn.Module, part: str, trace: Trace) -> Iterator[None]:
        ties = NearTies(trace.block_input.shape[1], module)

        def after(_: Any, inputs: tuple, output: Any) -> None:
            if part in CHOOSERS:
                ties.__exit__(None, None, None)
                trace.fragile[part] = ties.tokens
            trace.inputs[part] = inputs
            trace.outputs[part] = self.part_output(part, output)

        def before(*_: Any) -> None:
            if part in CHOOSERS:
                ties.__enter__()

        with module.register_forward_pre_hook(before), module.register_forward_hook(after, always_call=True):
            yield


class StockReference(Reference):
    description = f"transformers {transformers.__version__} in float32"

    def __init__(self, weights: Weights, config: Any) -> None:
        self.weights = weights
        self.declared = weights.checkpoint.family.reference
        self.renames = [*self.declared.renames(config.get_text_config()), *RENAMES]
        self.turns = self.declared.turns(config.get_text_config())
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        # Parameters go to the meta device as they are made. Buffers stay real, since they are computed, not loaded.
        hook = nn.modules.module.register_module_parameter_registration_hook(_to_meta)
        with hook, torch.random.fork_rng(devices=[]):
            self.model = auto_class(config).from_config(
                config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
            )
        self.decoder = getattr(self.model.model, "language_model", self.model.model)
        self.model.eval()
        self.model.lm_head.forward = self.head
        self.outer(self.decoder, "embed_tokens").forward = self.embed
        self.declared.prepare(self.decoder, config.get_text_config())

    def our_name(self, name: str) -> str:
        name = f".{name}."
        for theirs, ours in self.renames:
            name = name.replace(f".{theirs}.", f".{ours}.")
        return name[1:-1]

    def logits(self, ids: Tensor) -> Tensor:
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False, output_router_logits=False).logits

    def tensor(self, name: str) -> Tensor:
        for theirs, ours in self.declared.joined.items():
            if name.endswith(theirs):
                parts = [self.weights.get(name.removesuffix(theirs) + part) for part in ours]
                return torch.cat([part.unflatten(0, (self.turns.get(theirs, 1), -1)) for part in parts], 1).flatten(
                    0, 1
                )
        return self.weights.get(name)

    def lone_expert(self, module: Any, tensors: dict[str, Tensor]) -> Callable[..., Tensor]:
        lone = copy.copy(module)
        lone._parameters = self.fused(module, tensors)
        lone.num_experts = 1
        return partial(type(module).forward, lone)

    def fused(self, module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One expert's tensors, as transformers' module holds them."""
        found = {}
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            gate, up, down = (tensors.get(f"{name}_proj.{kind}") for name in ("gate", "up", "down"))
            if up is None or down is None:
                continue
            if gate is not None:
                up = torch.cat([gate, up], 1) if module.is_concatenated else torch.stack([gate, up], 2).flatten(1, 2)
            for name, value in (("up_proj" if gate is None else "gate_up_proj", up), ("down_proj", down)):
                found[name + suffix] = value.mT if kind == "weight" and module.is_transposed else value
        return found

    def part_output(self, part: str, output: Any) -> Any:
        if part == "mlp.router" and output is not None:
            return output[2], output[1]  # after the logits come the weights, then the ids
        return output[0] if isinstance(output, tuple) and not self.declared.reads_residual(part) else output


class NearTies(TorchFunctionMode):
    """Watches a chooser rank candidates, and marks the tokens for which the last one in barely beat the first out."""

    def __init__(self, tokens: int, chooser: nn.Module) -> None:
        super().__init__()
        self.chooser: Any = chooser
        self.tokens = torch.zeros(tokens, dtype=torch.bool)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("topk", "argsort") and args[0].numel() == len(self.tokens) * args[0].shape[-1]:
            scores = args[0].reshape(len(self.tokens), -1).sort(descending=True).values
            kept = result.values.shape[-1] if name == "topk" else self.kept_of(scores.shape[1])
            gaps = (scores[:, :-1] - scores[:, 1:])[:, kept - 1 : kept]
            largest = scores.masked_fill(scores < -1e30, 0).abs().amax(1, keepdim=True)
            self.tokens |= (gaps <= NEAR_TIE * largest).any(1)
        return result

    def kept_of(self, candidates: int) -> int:
        """After a whole sort: of groups, of experts, or of runs of keys."""
        chooser = self.chooser
        if candidates == getattr(chooser, "groups", None) and chooser.top_groups < chooser.groups:
            return chooser.top_groups
        return getattr(chooser, "top_k", candidates) // getattr(chooser, "pool", 1)


def make_reference(weights: Weights, config: Any) -> Reference:
    known = type(config).model_type in transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    is_pruned = getattr(config.get_text_config(), "experts_per_layer", None)
    return (StockReference if known and not is_pruned else Reference)(weights, config)


def auto_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def _to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
    return parameter if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"))


def _release(module: nn.Module) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            module._parameters[name] = nn.Parameter(parameter.to("meta"))

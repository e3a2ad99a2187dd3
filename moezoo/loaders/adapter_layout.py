"""A LoRA adapter between our modules and transformers', whose layout is the one on disk.

We adapt three stacks of experts, with A [rank, expert x in] and B [expert x out, rank]. transformers has two
parameters, `gate_up_proj` and `down_proj`, which PEFT adapts with A [expert x rank, in] and B [out, rank x expert].
Its pair on `gate_up_proj` becomes two pairs of ours that start with the same A. Our two become one pair with the sum
of their ranks. So it is, too, with a linear layer of theirs that is several of ours.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from moezoo.layers import Linear, Router
from moezoo.loaders.names import Names, our_rows, stored_rows
from moezoo.models.family import Source

PREFIX = "base_model.model."  # of each tensor that PEFT saves
STACKS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")
TARGETING = (
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern",
    "alpha_pattern", "lora_dropout",
)  # fmt: skip
Tensors = dict[str, Tensor]
Sizes = dict[str, tuple[int, float]]  # the rank and the alpha of each target


@dataclass(frozen=True)
class Target:
    """One of our matrices, and what transformers has in its place."""

    path: str
    shape: tuple[int, ...]
    is_router: bool
    is_parameter: bool  # transformers holds it as a bare parameter, not as a linear layer
    theirs: str  # a module; for a stack, a parameter
    source: Source

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_fused(self) -> bool:
        return self.theirs.endswith(STACKS) if self.is_stack else len(self.source.shares) > 1

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (1, *self.shape)[-3:]


def targets_of(network: nn.Module, names: Names) -> list[Target]:
    targets = {}
    for name, module in network.named_modules():
        path = name.removesuffix(".base_layer")
        if isinstance(module, Linear | Router) and not re.search(
            r"\.(lora_\w+|original_module|modules_to_save)\b", path
        ):
            source = _source(path, len(module.shape) == 3, names)
            theirs = source.theirs.removesuffix(".weight")
            if theirs.startswith(names.family.prefix):
                theirs = _module_prefix(names) + theirs.removeprefix(names.family.prefix)
            saved = next(source for source in names.sources(f"{path}.weight") if source.saved)
            is_parameter = not saved.theirs.endswith(".weight")
            targets[path] = Target(path, module.shape, isinstance(module, Router), is_parameter, theirs, source)
    return list(targets.values())


def _module_prefix(names: Names) -> str:
    return names.family.module_prefix or names.family.prefix


def _source(path: str, is_stack: bool, names: Names) -> Source:
    """Of the names that checkpoints give a matrix, the one that transformers' module has."""
    *others, own = names.sources(f"{path}.weight")
    if path.startswith("mtp."):  # transformers has no draft layer
        return Source(path, path)
    if is_stack:
        return next((source for source in others if source.theirs.endswith(STACKS)), own)
    modules = [source for source in others if source.theirs.endswith(".weight")]
    modules = [source for source in modules if source.saved or len(source.shares) == 1]
    moved = [source for source in modules if source.theirs.endswith(f".{path.rpartition('.')[2]}.weight")]
    return [
        *(source for source in others if source.is_module),
        *moved,
        *(source for source in modules if source.saved),
        own,
    ][0]


def is_targeted(config: LoraConfig, name: str) -> bool:
    """Whether `target_modules` picks a linear layer of this name."""
    if config.target_modules == "all-linear":
        config = copy.copy(config)
        config.target_modules = "(?!lm_head).*"
    return bool(config.target_modules and check_target_module_exists(config, name))


def set_targets(config: LoraConfig, names: Iterable[str]) -> None:
    config.target_modules = set(names)  # type: ignore[assignment]  # PEFT holds them as a set


def spell_out(config: LoraConfig, targets: list[Target]) -> None:
    """Turns a pattern or "all-linear" into names. For GLM, PEFT would shorten them and so match more."""
    if isinstance(config.target_modules, str):
        picked = [target for target in targets if not target.is_router and is_targeted(config, target.path)]
        if config.target_modules == "all-linear":  # the same matrices as in transformers, and the experts
            picked = [target for target in picked if target.is_stack or not target.is_parameter]
        if picked:
            set_targets(config, (target.path.removeprefix("model.") for target in picked))


def _has_parameter(config: LoraConfig, name: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in config.target_parameters or ())


def _size(config: LoraConfig, name: str) -> tuple[int, float]:
    ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
    rank = ranks.get(get_pattern_key(list(ranks), name), config.r)
    return rank, alphas.get(get_pattern_key(list(alphas), name), config.lora_alpha)


def _scale(config: LoraConfig, rank: int, alpha: float) -> float:
    return alpha / rank ** (0.5 if config.use_rslora else 1)


def _retargeted(config: LoraConfig, modules: Sizes, parameters: Sizes) -> LoraConfig:
    """With each target named in full."""
    config = copy.copy(config)
    sizes = modules | parameters
    set_targets(config, modules)
    config.target_parameters = sorted(parameters) or None
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {name: rank for name, (rank, _) in sizes.items() if rank != config.r}
    config.alpha_pattern = {name: alpha for name, (_, alpha) in sizes.items() if alpha != config.lora_alpha}
    return config


def targeting(config: LoraConfig) -> dict[str, Any]:
    """The fields in which the two layouts differ, as JSON holds them."""
    fields = {name: getattr(config, name) for name in TARGETING}
    return {name: sorted(value) if isinstance(value, set) else value for name, value in fields.items()}


def _key(module: str, factor: str) -> str:
    return f"{PREFIX}{module}.lora_{factor}.weight"


def _renamed(tensors: Tensors, modules: dict[str, str], old_prefix: str, new_prefix: str) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        module = re.split(r"\.(?:lora_|base_layer\.)", name.removeprefix(PREFIX))[0]
        if module in modules:
            renamed[name.replace(PREFIX + module, PREFIX + modules[module], 1)] = tensor
        else:
            renamed[name.replace(PREFIX + old_prefix, PREFIX + new_prefix, 1)] = tensor
    return renamed


def _wrapper(parameter: str, config: LoraConfig) -> str:
    """PEFT wraps the experts once for each parameter, and the first wrapper is the inner one."""
    experts, _, name = parameter.rpartition(".")
    if not parameter.endswith(STACKS):  # a linear layer
        return parameter
    is_inner = name != "down_proj" and _has_parameter(config, f"{experts}.down_proj")
    return f"{experts}.base_layer" if is_inner else experts


def _sharers(targets: list[Target]) -> dict[str, list[Target]]:
    """By transformers' parameter or linear layer, our matrices that it holds."""
    sharers = defaultdict[str, list[Target]](list)
    for target in targets:
        if target.is_fused:
            sharers[target.theirs].append(target)
    return sharers


def to_transformers(
    config: LoraConfig, tensors: Tensors, network: nn.Module, names: Names
) -> tuple[LoraConfig, Tensors, dict[str, Any] | None]:
    """Also returns what `from_transformers` needs in order to undo the joining of stacks."""
    targets = [target for target in targets_of(network, names) if _key(target.path, "A") in tensors]
    sharers = _sharers(targets)
    if sharers and config.lora_bias:  # PEFT has none for a parameter
        return config, tensors, None
    tensors = dict(tensors)
    modules, parameters, factors = {}, {}, {}
    for target in targets:
        if target.is_router:
            parameters[f"{target.theirs}.weight"] = _size(config, f"{target.path}.weight")
        elif not target.is_fused:
            modules[target.theirs] = _size(config, target.path)
    for parameter, stacks in sharers.items():
        factors[parameter], size = _joined(config, stacks, tensors)
        (parameters if stacks[0].is_stack else modules)[parameter] = size
    renames = {target.path: target.theirs for target in targets}
    tensors = _renamed(tensors, renames, "model.", _module_prefix(names))
    if all(target.theirs.endswith(target.path.removeprefix("model.")) for target in targets) and not sharers:
        return config, tensors, None
    theirs = _retargeted(config, modules, parameters)
    for parameter, (a, b) in factors.items():
        tensors |= {_key(_wrapper(parameter, theirs), "A"): a, _key(_wrapper(parameter, theirs), "B"): b}
        theirs.lora_dropout = 0.0  # PEFT has none for a parameter
    return theirs, tensors, targeting(config) if sharers else None


def _joined(
    config: LoraConfig, stacks: list[Target], tensors: Tensors
) -> tuple[tuple[Tensor, Tensor], tuple[int, float]]:
    """Takes the stacks' factors out of `tensors`. Each stack has its own ranks of A, and its own rows of B."""
    scales = [_scale(config, *_size(config, stack.path)) for stack in stacks]
    all_a, all_b = [], []
    for stack, scale in zip(stacks, scales, strict=True):
        count, rows, _ = stack.stack_shape
        a = rearrange(tensors.pop(_key(stack.path, "A")), "rank (expert i) -> expert rank i", expert=count)
        b = rearrange(tensors.pop(_key(stack.path, "B")), "(expert o) rank -> o rank expert", expert=count)
        spread = b.new_zeros(stored_rows(stack.source, rows), *b.shape[1:])
        spread[our_rows(stack.source, rows)] = b if scale == scales[0] else b * (scale / scales[0])
        all_a.append(a)
        all_b.append(spread)
    a, b = torch.cat(all_a, 1), torch.cat(all_b, 1)
    rank = a.shape[1]
    alpha = _size(config, stacks[0].path)[1] if len(stacks) == 1 else scales[0] / _scale(config, rank, 1)
    return (a.flatten(0, 1), b.flatten(1)), (rank, alpha)


def our_config(config: LoraConfig, targets: list[Target], tensors: Tensors | None = None) -> LoraConfig:
    """The config itself, if it picks the same matrices here as in transformers. `tensors` have our modules' names."""
    has_stacks = tensors is None or any(_key(target.path, "A") in tensors for target in targets if target.is_stack)
    modules, parameters = {}, {}
    is_same = True
    for target in targets:
        by_our_name = not target.is_router and is_targeted(config, target.path)
        if target.is_router:
            if tensors and _key(target.path, "A") in tensors and _has_parameter(config, f"{target.theirs}.weight"):
                parameters[f"{target.path}.weight"] = _size(config, f"{target.theirs}.weight")
                is_same = False
            elif tensors and _key(target.path, "A") in tensors and is_targeted(config, target.theirs):  # a linear layer
                parameters[f"{target.path}.weight"] = _size(config, target.theirs)
                is_same = False
            elif _has_parameter(config, f"{target.path}.weight") and (not tensors or _key(target.path, "A") in tensors):
                parameters[f"{target.path}.weight"] = _size(config, f"{target.path}.weight")
        elif target.is_fused and _has_parameter(config, target.theirs):
            modules[target.path] = _size(config, target.theirs)
            is_same = False
        elif target.is_stack and by_our_name and not has_stacks:  # in transformers that name matched only dense MLPs
            is_same = False
        elif by_our_name:
            modules[target.path] = _size(config, target.path)
        elif not target.is_stack and is_targeted(config, target.theirs):
            modules[target.path] = _size(config, target.theirs)
            is_same = False
    return config if is_same else _retargeted(config, modules, parameters)


def from_transformers(
    config: LoraConfig, tensors: Tensors, network: nn.Module, names: Names, joined_from: dict[str, Any] | None
) -> tuple[LoraConfig, Tensors]:
    """It also takes our own layout. A tensor that fits nothing is passed on, for the caller to refuse."""
    targets = targets_of(network, names)
    renames = {target.theirs: target.path for target in targets if not (target.is_stack or target.is_fused)}
    skipped = tuple(PREFIX + start for _, start in names.family.skipped)  # such as a vision tower
    stored = {name: tensor for name, tensor in tensors.items() if not name.startswith(skipped)}
    pairs = {}
    for parameter in _sharers(targets):
        keys = [_key(_wrapper(parameter, config), factor) for factor in "AB"]
        is_adapted = _has_parameter(config, parameter) or not parameter.endswith(STACKS)
        if is_adapted and all(key in stored for key in keys):
            pairs[parameter] = [stored.pop(key) for key in keys]
    tensors = _renamed(stored, renames, _module_prefix(names), "model.")
    for target in targets:
        if target.is_stack:
            _stack_experts(target, tensors)
    if joined_from is None:
        ours = our_config(config, targets, tensors)
    else:
        ours = copy.copy(config)
        vars(ours).update({name: joined_from[name] for name in TARGETING})
        if isinstance(ours.target_modules, list):
            set_targets(ours, ours.target_modules)
    for parameter, stacks in _sharers([target for target in targets if is_targeted(ours, target.path)]).items():
        if parameter in pairs:
            tensors |= _split(ours, stacks, pairs[parameter], is_joined=joined_from is not None)
    return ours, tensors


def _stack_experts(stack: Target, tensors: Tensors) -> None:
    """transformers 4 had a module for each expert."""
    experts, _, name = stack.path.rpartition(".")
    for factor, axis in (("A", 1), ("B", 0)):
        keys = [_key(f"{experts}.{expert}.{name}", factor) for expert in range(stack.shape[0])]
        if all(key in tensors for key in keys):
            tensors[_key(stack.path, factor)] = torch.cat([tensors.pop(key) for key in keys], axis)


def _split(config: LoraConfig, stacks: list[Target], pair: list[Tensor], is_joined: bool) -> Tensors:
    a, b = pair
    count, rows, inputs = stacks[0].stack_shape
    ranks = [_size(config, stack.path)[0] for stack in stacks]
    scales = [_scale(config, *_size(config, stack.path)) for stack in stacks]
    rank = sum(ranks) if is_joined else ranks[0]
    shapes = [count * rank, inputs], [stored_rows(stacks[0].source, rows), rank * count]
    if (found := (list(a.shape), list(b.shape))) != shapes:
        raise ValueError(f"the factors of {stacks[0].theirs} have shapes {found}, but the config implies {shapes}")
    a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count))
    tensors = {}
    for index, (stack, scale) in enumerate(zip(stacks, scales, strict=True)):
        own = slice(sum(ranks[:index]), sum(ranks[: index + 1])) if is_joined else slice(None)
        own_b = rearrange(b[our_rows(stack.source, stack.shape[-2]), own], "o rank expert -> (expert o) rank")
        tensors[_key(stack.path, "A")] = rearrange(a[:, own], "expert rank i -> rank (expert i)")
        tensors[_key(stack.path, "B")] = own_b if scale == scales[0] else own_b * (scales[0] / scale)
    return tensors

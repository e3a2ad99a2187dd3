"""Our loaders under transformers' names, so that a model card's code needs only another import."""

import os
from inspect import signature
from typing import Any

import transformers

from moezoo.hf.pretrained import from_config, from_pretrained, load_tokenizer

HUB_OPTIONS = signature(load_tokenizer).parameters.keys()


class AutoModelForCausalLM:
    from_config = staticmethod(from_config)

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | os.PathLike, **options: Any) -> Any:
        return from_pretrained(pretrained_model_name_or_path, **options)


class AutoTokenizer:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | os.PathLike, **options: Any) -> Any:
        """`load_tokenizer`. Any further option, such as `padding_side`, sets the tokenizer's attribute of that name."""
        hub = {name: options[name] for name in options.keys() & HUB_OPTIONS}
        tokenizer = load_tokenizer(pretrained_model_name_or_path, **hub)
        for name in sorted(options.keys() - HUB_OPTIONS - {"trust_remote_code", "use_fast"}):
            if not hasattr(tokenizer, name):
                raise ValueError(f"the tokenizer has no option {name}")
            setattr(tokenizer, name, options[name])
        return tokenizer


def pipeline(task: str, model: Any, tokenizer: Any = None, model_kwargs: dict | None = None, **options: Any) -> Any:
    """transformers' text-generation pipeline, on a model that we load."""
    if task != "text-generation":
        raise ValueError(f"moezoo's pipeline does only 'text-generation', not {task!r}")
    if isinstance(model, str | os.PathLike):
        names = {*signature(from_pretrained).parameters, "torch_dtype", "device_map", "trust_remote_code"}
        loading = {name: options.pop(name) for name in options.keys() & names} | (model_kwargs or {})
        tokenizer = tokenizer or load_tokenizer(model, **{name: loading[name] for name in loading.keys() & HUB_OPTIONS})
        model = from_pretrained(model, **loading)
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer or model.name_or_path)
    return transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device, **options)

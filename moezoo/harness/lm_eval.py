"""Importing this offers moezoo's models to lm-eval, as `--model moezoo`."""

from inspect import signature
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from moezoo.hf.auto import HUB_OPTIONS
from moezoo.hf.pretrained import from_pretrained, load_tokenizer

OURS = signature(from_pretrained).parameters.keys() - {"device"}


@register_model("moezoo")
class MoezooLM(HFLM):
    def __init__(self, pretrained: str, device: str | None = None, **options: Any) -> None:
        """lm-eval's `device` is a GPU unless it is told otherwise, so it is not used."""
        loading = {name: options.pop(name) for name in options.keys() & OURS}
        if unknown := options.keys() - signature(HFLM.__init__).parameters.keys() | options.keys() & {"peft", "delta"}:
            raise ValueError(f"--model_args has {', '.join(sorted(unknown))}, which moezoo does not take")
        hub = {name: loading[name] for name in loading.keys() & HUB_OPTIONS}
        tokenizer = load_tokenizer(options.pop("tokenizer", pretrained), **hub)
        super().__init__(from_pretrained(pretrained, **loading), backend="causal", tokenizer=tokenizer, **options)

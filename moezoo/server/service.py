"""One model behind the routes: from a conversation or a text, checked and tokenised, to the specs for it."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from moezoo.engine.cache_files import CacheFiles
from moezoo.engine.images import LARGEST_KEY
from moezoo.engine.inputs import refuse_media_tokens
from moezoo.engine.loop import Engine
from moezoo.engine.sampling import checkpoint_sampling
from moezoo.loaders.files import PACKED_INDEX
from moezoo.loaders.memory import available_memory, gibibytes
from moezoo.parallel.device import free_memory
from moezoo.server.generation import Choice, Generation
from moezoo.server.images import Images, without_unseen_images
from moezoo.server.jobs import Jobs
from moezoo.server.matchers import Matchers
from moezoo.server.metrics import Metrics
from moezoo.server.spec import ImageSpec, SequenceSpec
from moezoo.server.worker import Worker
from moezoo.text.budget import ThinkingLimit
from moezoo.text.grammar import Constraints, callable_functions
from moezoo.text.limits import check_json, check_length
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Template

MOST_SEQUENCES = 128  # of one request: its prompts times n
CHARACTERS_A_TOKEN = 8  # more than ordinary text has
MOST_TEXT_BYTES = 1 << 21  # of one request, unless the context holds more
MOST_DECODED_TOKENS = 1 << 18  # likewise
MOST_ITEMS = 16_384  # the messages, calls and results of a conversation
MOST_NAME_LENGTH = 1024  # of a past call, which is repeated with each of its results
MOST_PROMPT_SCORES = 1 << 22  # log-probabilities of one request's prompts


class ContextOverflow(ValueError):
    """Agents shorten their history when they recognise these words."""

    def __init__(self, context: int, length: str) -> None:
        super().__init__(
            f"prompt is too long: this model's maximum context length is {context} tokens, with the reply. "
            f"However, the prompt has {length}"
        )


@dataclass
class Settings:
    name: str
    api_keys: tuple[str, ...] = ()
    is_local: bool = True  # whether it listens on a loopback address
    context_length: int | None = None
    cache_bytes: int | None = None
    cache_dir: Path | None = None
    disk_bytes: int = 20 << 30
    lookup: bool = True
    max_running: int = 16
    max_waiting: int = 256
    reasoning_fields: tuple[str, ...] = ("reasoning_content",)


@dataclass
class Options:
    """What every route's body comes down to, beside its prompt."""

    sampling: dict[str, Any] = field(default_factory=dict)  # fields of a spec. The rest come from the checkpoint
    max_tokens: int | None = None
    seed: int | None = None
    n: int = 1
    stop: list[str] = field(default_factory=list)
    echo: bool = False


class Service:
    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerFast, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.template = Template(tokenizer)
        self.vocabulary = self.template.vocabulary
        self.size = model.vocabulary
        self.end_tokens = self.template.end_tokens(model.generation_config.eos_token_id)
        self.sampling: dict[str, Any] = dict(temperature=1.0) | checkpoint_sampling(model.generation_config)
        self.matchers = Matchers(tokenizer, self.size, self.end_tokens)
        self.cache_bytes = settings.cache_bytes or _spare_memory(model) // 2  # for running and finished sequences
        if model.ranks:
            self.cache_bytes = model.ranks.broadcast(self.cache_bytes)
        files = CacheFiles(settings.cache_dir, settings.disk_bytes) if settings.cache_dir else None
        jobs = Jobs(model, self.matchers, self.cache_bytes, settings.max_running, self.template, files)
        self.context = _context(jobs.engine, settings.context_length)  # tokens of a prompt and its reply
        self.worker = Worker(jobs, model.ranks, settings.max_waiting)
        self.metrics = Metrics(self.worker)
        self._most_bytes = max(MOST_TEXT_BYTES, CHARACTERS_A_TOKEN * self.context)
        self._needs_snapshots = not all(state.keeps_every_token for state in model.new_cache().states())

    def render(self, chat: Chat) -> str:
        """A conversation beyond the limits is refused before the template sees it."""
        calls = [call for message in chat.messages for call in message.calls]
        if len(chat.messages) + len(calls) > MOST_ITEMS:
            raise ValueError(f"a conversation may have {MOST_ITEMS:,} messages, tool calls and results in all")
        if any(len(call.name) > MOST_NAME_LENGTH for _, call in calls):
            raise ValueError(f"the name in a tool call may have at most {MOST_NAME_LENGTH:,} characters")
        check_json("the tools", chat.tools)
        check_json("the response format", chat.response_format)
        check_json("chat_template_kwargs", chat.variables)
        for tool in chat.tools:
            check_length(f"the schema of {tool['name']}", tool.get("parameters"))
        if repeated := [name for name, count in Counter(tool["name"] for tool in chat.tools).items() if count > 1]:
            raise ValueError(f"two tools are named {repeated[0]}")
        texts = [text for own in chat.messages for text in (own.content, own.reasoning, own.name, own.call_id)]
        self._check_text([*texts, json.dumps([calls, chat.tools, chat.response_format, chat.variables])])
        return self.template.render(chat)

    def chat(self, chat: Chat, constraints: Constraints, options: Options) -> Generation:
        functions = callable_functions(chat.tools, constraints)
        chat = without_unseen_images(chat, self.model)
        text = self.render(chat)
        images = Images(chat, self.model.vision)
        ids, placed = images.encode(text, self.encode)
        spec = replace(self._spec(ids, options, placed), files=images.files)
        if functions is not None:
            spec.grammar = self.template.grammar(text, functions, constraints, chat.continued)
        spec.thinking = ThinkingLimit.of(self.template, chat, text)
        spec.boundaries = self.template.boundaries(_masked(ids, placed))
        if self._needs_snapshots:
            spec.branch_points = self.template.branch_points(
                chat, ids, lambda text: images.encode_any(text, self.vocabulary.encode)[0]
            )
        tools = [] if constraints.tool_choice == "none" else chat.tools
        is_verbatim = constraints.schema is not None and constraints.tool_choice != "required"
        stops = [] if is_verbatim else options.stop  # one would cut the JSON short
        stream = partial(ReplyStream.after, self.template, text, tools, stops, is_verbatim, chat.continued)
        return self._generation([spec], stream, options, one_call=not constraints.parallel)

    def count_tokens(self, chat: Chat) -> int:
        chat = without_unseen_images(chat, self.model)
        text = self.render(chat)
        self._check_text([text])
        return len(Images(chat, self.model.vision).encode(text, self.vocabulary.encode)[0])

    def complete(self, prompts: list[str] | list[list[int]], options: Options) -> Generation:
        if len(prompts) * options.n > MOST_SEQUENCES:
            raise ValueError(f"a request may have {MOST_SEQUENCES} choices, not {len(prompts) * options.n}")
        self._check_text([prompt for prompt in prompts if isinstance(prompt, str)])
        ids = [self.encode(prompt, True) if isinstance(prompt, str) else prompt for prompt in prompts]
        specs = [self._spec(own, options) for own in ids]
        scores = options.n * sum(len(own.ids) * (1 + (own.logprobs or 0)) for own in specs if own.scores_prompt)
        if scores > MOST_PROMPT_SCORES:
            raise ValueError(f"echo would give {scores:,} log-probabilities, but the limit is {MOST_PROMPT_SCORES:,}")
        generation = self._generation(specs, partial(ReplyStream.raw, self.vocabulary, options.stop), options)
        if options.echo:
            texts = [prompt if isinstance(prompt, str) else self.vocabulary.decode(prompt) for prompt in prompts]
            for choice in generation.choices:
                choice.echo = texts[choice.index // options.n]
        return generation

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """A text that is far too long is refused after a part of it."""
        context = self.context
        part = CHARACTERS_A_TOKEN * context
        while part < len(text):
            if len(self.vocabulary.encode(text[:part])) > context + 64:  # a cut can add a few
                raise ContextOverflow(context, f"more than {context} tokens")
            part *= 2
        return self.vocabulary.encode(text, add_special_tokens)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """For a client that counts, so the text may be longer than the context."""
        self._check_text([text])
        return self.vocabulary.encode(text, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        most = max(MOST_DECODED_TOKENS, self.context)
        if len(tokens) > most:
            raise ValueError(f"there are {len(tokens):,} tokens, but at most {most:,} are decoded")
        self.check_tokens("tokens", tokens)
        return self.vocabulary.decode(tokens)

    def check_tokens(self, name: str, tokens: list[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise ValueError(
                f"{name} has ids from {min(tokens)} to {max(tokens)}, but the last token is {self.size - 1}"
            )

    def _check_text(self, texts: list[str]) -> None:
        size = sum(len(text.encode(errors="replace")) for text in texts)
        if size > self._most_bytes:
            length = f"{size:,} bytes of text, and a request may have at most {self._most_bytes:,}"
            raise ContextOverflow(self.context, length)

    def _spec(self, ids: list[int], options: Options, images: Sequence[ImageSpec] = ()) -> SequenceSpec:
        if not ids:
            raise ValueError("the prompt is empty")
        room = self.context - len(ids)
        if room < 1:
            raise ContextOverflow(self.context, f"{len(ids)} tokens")
        self.check_tokens("prompt", ids)
        if self.model.refused_input:
            refuse_media_tokens(torch.tensor([_masked(ids, images)]), self.model)
        max_tokens = room if options.max_tokens is None else min(options.max_tokens, room)
        seed = secrets.randbits(63) if options.seed is None else options.seed % 2**64
        spec = SequenceSpec(ids, max_tokens, self.end_tokens, seed, **self.sampling | options.sampling)
        self.check_tokens("logit_bias", [token for token, _ in spec.logit_bias])
        spec.lookup = self.settings.lookup
        spec.images = list(images)
        spec.scores_prompt = options.echo and spec.logprobs is not None
        return spec

    def _generation(
        self, specs: list[SequenceSpec], stream: "partial[ReplyStream]", options: Options, one_call: bool = False
    ) -> Generation:
        most = self.settings.max_running + self.settings.max_waiting
        if len(specs) * options.n > most:
            raise ValueError(f"the request has {len(specs) * options.n} choices, but the server holds only {most}")
        each = [replace(spec, seed=_seed_of(i, spec.seed)) for spec in specs for i in range(options.n)]
        choices = [Choice(index, spec, stream(), self.metrics, one_call) for index, spec in enumerate(each)]
        return Generation(choices, options.n)


def _masked(ids: list[int], images: Sequence[ImageSpec]) -> list[int]:
    """Without the placeholders of these images."""
    ids = ids[:]
    for start, tokens, _ in images:
        ids[start : start + tokens] = [LARGEST_KEY] * tokens
    return ids


def _seed_of(choice: int, seed: int) -> int:
    """The first choice is the reply that `n=1` gives. With `seed + choice`, nearby seeds would share the others."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()) if choice else seed


def _context(engine: Engine, wanted: int | None) -> int:
    sizes, budget = engine.scheduler.sizes, int(engine.scheduler.cache_bytes)
    assert sizes
    fitting = sizes.tokens_in(budget)
    if fitting < (wanted or 16):
        needed = gibibytes(sizes.of(wanted or 16))
        raise MemoryError(f"{wanted or 16} tokens need {needed} of cache, but --cache-memory is {gibibytes(budget)}")
    trained = getattr(engine.model.config.get_text_config(), "max_position_embeddings", None) or fitting
    return wanted or min(trained, fitting)


def _spare_memory(model: Any) -> int:
    if free := free_memory(model.device):
        return free
    available = available_memory() or 8 << 30
    # Mapped weights count as available, but a cache that pushed them out would slow every step.
    mapped = model.get_memory_footprint() if model.origin.path and (model.origin.path / PACKED_INDEX).exists() else 0
    return max(available - mapped, available // 8) // (model.ranks.on_this_host if model.ranks else 1)

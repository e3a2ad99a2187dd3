"""One model behind the routes: from a conversation or a text, checked and tokenised, to the orders for it."""

import secrets
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from moezoo.engine.inputs import refuse_media_tokens
from moezoo.engine.sampling import checkpoint_sampling
from moezoo.engine.sizes import Sizes
from moezoo.loaders.files import PACKED_INDEX
from moezoo.loaders.memory import available_memory, gibibytes
from moezoo.parallel.device import free_memory
from moezoo.server.generation import Choice, Generation
from moezoo.server.matchers import Matchers
from moezoo.server.metrics import Metrics
from moezoo.server.order import Order
from moezoo.server.scheduler import Capacity, Scheduler
from moezoo.server.worker import Worker
from moezoo.text.grammar import Demand, grammar_for
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Template

MOST_SEQUENCES = 128  # of one request: its prompts times n
CHARACTERS_A_TOKEN = 8  # more than ordinary text has
MOST_COUNTED_CHARACTERS = 1 << 21


class ContextOverflow(ValueError):
    """Agents shorten their history when they recognise these words."""

    def __init__(self, context: int, tokens: int, is_whole: bool = True) -> None:
        super().__init__(
            f"prompt is too long: this model's maximum context length is {context} tokens, with the reply. "
            f"However, the prompt has {'' if is_whole else 'more than '}{tokens} tokens"
        )


@dataclass
class Settings:
    name: str
    api_keys: tuple[str, ...] = ()
    is_local: bool = True  # whether it listens on a loopback address
    context_length: int | None = None
    cache_bytes: int | None = None
    max_running: int = 16
    max_waiting: int = 256
    reasoning_fields: tuple[str, ...] = ("reasoning_content",)


@dataclass
class Options:
    """What every route's body comes down to, beside its prompt."""

    sampling: dict[str, Any] = field(default_factory=dict)  # fields of an Order. The rest come from the checkpoint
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
        sizes = Sizes(model, drafts=model.mtp is not None)
        self.capacity = _capacity(model, sizes, settings)
        self.worker = Worker(Scheduler(model, self.matchers, sizes, self.capacity), model.ranks, settings.max_waiting)
        self.metrics = Metrics(self.worker)
        self._needs_forks = not all(state.keeps_every_token for state in model.new_cache().states())

    def chat(self, chat: Chat, demand: Demand, options: Options) -> Generation:
        text = self.template.render(chat)
        order = self._order(self.encode(text), options)
        order.grammar = grammar_for(self.template, text, chat.tools, demand)
        if order.grammar:
            self.matchers.compiled(order.grammar)  # a schema's fault is found now, and off the engine's thread
        if self._needs_forks:
            order.forks = self.template.forks(chat, order.ids)
        tools = [] if demand.tool_choice == "none" else chat.tools
        is_verbatim = demand.schema is not None and demand.tool_choice != "required"
        stops = [] if is_verbatim else options.stop  # one would cut the JSON short
        stream = partial(ReplyStream.after, self.template, text, tools, stops, is_verbatim)
        return self._generation([order], stream, options, one_call=not demand.parallel)

    def complete(self, prompts: list[str] | list[list[int]], options: Options) -> Generation:
        if len(prompts) * options.n > MOST_SEQUENCES:
            raise ValueError(f"a request may have {MOST_SEQUENCES} choices, not {len(prompts) * options.n}")
        ids = [self.encode(prompt, True) if isinstance(prompt, str) else prompt for prompt in prompts]
        orders = [self._order(own, options) for own in ids]
        generation = self._generation(orders, partial(ReplyStream.raw, self.vocabulary, options.stop), options)
        for choice in generation.choices if options.echo else ():
            prompt = prompts[choice.index // options.n]
            choice.echo = prompt if isinstance(prompt, str) else self.vocabulary.decode(prompt)
        return generation

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """A text that is far too long is refused after a part of it."""
        context = self.capacity.context
        part = CHARACTERS_A_TOKEN * context
        while part < len(text):
            if len(self.vocabulary.encode(text[:part])) > context + 64:  # a cut can add a few
                raise ContextOverflow(context, context, is_whole=False)
            part *= 2
        return self.vocabulary.encode(text, add_special_tokens)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """For a client that counts, so the text may be longer than the context."""
        most = max(MOST_COUNTED_CHARACTERS, CHARACTERS_A_TOKEN * self.capacity.context)
        if len(text) > most:
            raise ValueError(f"the text has {len(text):,} characters, but at most {most:,} are tokenised")
        return self.vocabulary.encode(text, add_special_tokens)

    def check_tokens(self, name: str, tokens: list[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise ValueError(
                f"{name} has ids from {min(tokens)} to {max(tokens)}, but the last token is {self.size - 1}"
            )

    def _order(self, ids: list[int], options: Options) -> Order:
        if not ids:
            raise ValueError("the prompt is empty")
        room = self.capacity.context - len(ids)
        if room < 1:
            raise ContextOverflow(self.capacity.context, len(ids))
        self.check_tokens("prompt", ids)
        if self.model.refused_input:
            refuse_media_tokens(torch.tensor([ids]), self.model.refused_input)
        max_tokens = room if options.max_tokens is None else min(options.max_tokens, room)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        order = Order(ids, max_tokens, self.end_tokens, seed, **self.sampling | options.sampling)
        self.check_tokens("logit_bias", [token for token, _ in order.logit_bias])
        order.scores_prompt = options.echo and order.logprobs is not None
        return order

    def _generation(
        self, orders: list[Order], stream: "partial[ReplyStream]", options: Options, one_call: bool = False
    ) -> Generation:
        most = self.capacity.running + self.settings.max_waiting
        if len(orders) * options.n > most:
            raise ValueError(f"the request has {len(orders) * options.n} choices, but the server holds only {most}")
        each = [replace(order, seed=(order.seed + i) % 2**64) for order in orders for i in range(options.n)]
        choices = [Choice(index, order, stream(), self.metrics, one_call) for index, order in enumerate(each)]
        return Generation(choices, options.n)


def _capacity(model: Any, sizes: Sizes, settings: Settings) -> Capacity:
    budget = settings.cache_bytes or _spare_memory(model) // 2
    if model.ranks:
        budget = model.ranks.broadcast(budget)
    fitting = sizes.tokens_in(budget)
    wanted = settings.context_length
    if fitting < (wanted or 16):
        needed = gibibytes(sizes.of(wanted or 16))
        raise MemoryError(f"{wanted or 16} tokens need {needed} of cache, but --cache-memory is {gibibytes(budget)}")
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None) or fitting
    return Capacity(budget, settings.max_running, wanted or min(trained, fitting))


def _spare_memory(model: Any) -> int:
    if free := free_memory(model.device):
        return free
    available = available_memory() or 8 << 30
    # Mapped weights count as available, but a cache that pushed them out would slow every step.
    mapped = model.get_memory_footprint() if model.origin.path and (model.origin.path / PACKED_INDEX).exists() else 0
    return max(available - mapped, available // 8) // (model.ranks.on_this_host if model.ranks else 1)

"""What the bodies of the routes share: how they are checked, and their common fields."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from moezoo.server.log import note_once, printable
from moezoo.server.refusal import Refusal
from moezoo.server.service import MOST_SEQUENCES, Options, Service
from moezoo.server.writer import Writer
from moezoo.text.calls import NAME, ToolCall
from moezoo.text.schemas import Json, Schema, loads_or_text

MOST_MESSAGES = 8192
MOST_TOOLS = 1024
MOST_FIELDS = 256  # of one object
MOST_BIASES = 4096
VERBOSITY = dict(low="Keep your answers brief.", high="Answer in full detail.")
BUDGET_NAMES = "thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"
ALIASES = "repeat_penalty", *BUDGET_NAMES
# These cannot change the answer, and so are not worth a line in the log.
HARMLESS = """user store metadata client_metadata service_tier safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_options cache_control cache_prompt prediction stream_options context_management inference_geo speed
    """.split()  # noqa: SIM905
# These would, unless they are empty or have one of the values beside them. A route that has such a field takes it.
UNSUPPORTED: dict[str, tuple[Json, ...]] = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "mcp_servers", "web_search_options"), ()),
    **dict.fromkeys(("audio", "functions", "function_call", "chat_template", "lora", "logit_bias"), ()),
    **dict.fromkeys(("tools", "stop", "stop_sequences", "stop_token_ids", "bad_words", "allowed_token_ids"), ()),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "output_format", "regex", "ebnf"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "min_tokens", "echo", "logprobs"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "n", "best_of"), (1,)),
    "response_format": (dict(type="text"),),
}


def _few_biases(biases: Json) -> Json:
    if isinstance(biases, dict) and len(biases) > MOST_BIASES:
        raise ValueError(f"there may be at most {MOST_BIASES} biases")
    return biases


def _listed(value: Json) -> Json:
    return [own for own in (value if isinstance(value, list) else [value]) if own != ""]


def _parsed_arguments(value: Json) -> Json:
    """A client sends back whatever a model once wrote, and a refusal would end its conversation for good."""
    parsed = loads_or_text(value.strip() or "{}") if isinstance(value, str) else value
    return {} if parsed is None else parsed if isinstance(parsed, dict) else dict(arguments=parsed)


Member = TypeVar("Member")
Many = Annotated[list[Member], Field(fail_fast=True)]  # a million faults would hold the GIL for seconds
Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)]
Stops = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_listed)]
Arguments = Annotated[dict[str, Json], BeforeValidator(_parsed_arguments)]
ToolName = Annotated[str, Field(pattern=f"^{NAME.pattern}$", max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Part(BaseModel):
    """A null is the same as no field."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Json) -> Json:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MOST_FIELDS:
            raise ValueError(f"an object may have at most {MOST_FIELDS} fields")
        return {name: value for name, value in fields.items() if value is not None}


class Function(Part):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    @property
    def tool(self) -> Schema:
        fields = dict(name=self.name, description=self.description, parameters=self.parameters)
        return {name: value for name, value in fields.items() if value is not None}


class NamedSchema(Part):
    json_schema: Schema | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    @property
    def demanded(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("a format of type json_schema needs a schema")
        if self.type == "text" and self.json_schema is not None:
            raise ValueError("a format with a schema needs the type json_schema")
        return dict(type="object") if self.type == "json_object" and self.json_schema is None else self.json_schema

    @property
    def shown(self) -> Schema | None:
        schema = self.demanded
        return None if schema is None else dict(name=self.name, description=self.description, schema=schema)


class Call(Part):
    name: str
    arguments: Arguments = {}

    @property
    def call(self) -> ToolCall:
        return ToolCall(self.name, self.arguments)


class Body(Part, ABC):
    """Clients add fields every month, so an unknown one is ignored. Those in `UNSUPPORTED` would change the answer."""

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=AliasChoices(*BUDGET_NAMES))

    @model_validator(mode="before")
    @classmethod
    def _known(cls, fields: Json) -> Json:
        if not isinstance(fields, dict) or len(fields) > MOST_FIELDS:
            return fields
        for name in fields.keys() - {*cls.model_fields, *ALIASES, *HARMLESS}:
            if name in UNSUPPORTED and fields[name] not in (None, "", [], {}, *UNSUPPORTED[name]):
                raise Refusal(400, f"{name} is not supported", name)
            if name not in UNSUPPORTED and fields[name] is not None:
                note_once(f"the field {printable(name)} is unknown, and is ignored")
        return fields

    def budget(self, *others: int | None) -> int | None:
        """Of reasoning: the first that is given, with the protocol's own fields first. -1 is llama.cpp's for none."""
        given = next((own for own in (*others, self.thinking_budget) if own is not None), None)
        return None if given == -1 else given

    @abstractmethod
    def prepare(self, service: Service) -> Writer:
        """Does all that can refuse the request. It may take a while, so it runs off the event loop."""

    def options(self, max_tokens: int | None, **sampling: Any) -> Options:
        names = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
        sampling |= {name: getattr(self, name) for name in names if name in self.model_fields_set}
        if self.top_k is not None:
            sampling["top_k"] = max(self.top_k, 0)  # clients turn it off with -1
        return Options(sampling, max_tokens, self.seed)


class StreamOptions(Part):
    include_usage: bool = False


class ChoicesBody(Body):
    """What OpenAI's two kinds of completion share."""

    n: int = Field(1, ge=1, le=MOST_SEQUENCES)
    stop: Stops = Field(default_factory=list)
    logit_bias: Biases = Field(default_factory=dict)
    stream_options: StreamOptions = StreamOptions()

    def options(self, max_tokens: int | None, **sampling: Any) -> Options:
        options = super().options(max_tokens, logit_bias=list(self.logit_bias.items()), **sampling)
        options.n = self.n
        options.stop = self.stop
        return options


def explained(error: ValidationError) -> tuple[str, str | None]:
    """The message, and the field that it is about. Of a union's faults, the deepest says most."""
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
    place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))[:200]
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{place or 'the body'}: {reason}"[:600], place or None


def is_function(tool: Json, kind: str) -> bool:
    """Whether a tool has the type that its protocol gives a function.

    Agents also offer tools that run at their makers, or take free text. A model that is not shown them does without.
    """
    found = (tool.get("type") or kind) if isinstance(tool, dict) else kind
    if not isinstance(found, str):
        raise ValueError("a tool's type must be a string")
    if found != kind:
        note_once(f"the model is not shown a client's tool of type {printable(found)}")
    return found == kind


def functions_only(kind: str) -> BeforeValidator:
    def kept(tools: Json) -> Json:
        is_checked = isinstance(tools, list) and len(tools) <= MOST_TOOLS
        return [tool for tool in tools if is_function(tool, kind)] if is_checked else tools

    return BeforeValidator(kept)

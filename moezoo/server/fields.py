"""What the bodies of the routes share: how they are checked, and their common fields."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from moezoo.server.service import MOST_SEQUENCES, Options, Service
from moezoo.server.writer import Writer
from moezoo.text.calls import NAME, ToolCall
from moezoo.text.schemas import Json, Schema, loads_or_text

MOST_MESSAGES = 8192
MOST_TOOLS = 1024
MOST_FIELDS = 256  # of one object
MOST_BIASES = 4096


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
    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Json) -> Json:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MOST_FIELDS:
            raise ValueError(f"an object may have at most {MOST_FIELDS} fields")
        return {name: value for name, value in fields.items() if value is not None and name not in cls.ignored}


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
    """An unknown field might change the answer, so it is refused. Those in `ignored` cannot."""

    model_config = ConfigDict(extra="forbid")
    ignored = frozenset(
        """user store metadata client_metadata service_tier safety_identifier prompt_cache_key prompt_cache_retention
        prompt_cache_options cache_control cache_prompt prediction""".split()  # noqa: SIM905
    )

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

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
    if fault["type"] == "extra_forbidden":
        return f"{place} is not supported", place
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{place or 'the body'}: {reason}"[:600], place or None

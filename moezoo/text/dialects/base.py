"""What a dialect declares. The defaults suit a syntax of tags, with reasoning in <think>."""

import json
import math
from collections.abc import Callable, Collection, Container, Sequence

from moezoo.text.dialects.tags import TagReader, Tags
from moezoo.text.grammar import Grammar, either
from moezoo.text.probes import CALLS, MARK, Probes
from moezoo.text.reader import Continued, Reader, Scanner
from moezoo.text.schemas import Json, Schema

Apply = Callable[[list[Schema], list[Schema]], str]  # the chat template, for messages and tools
UNKNOWN_CALLS = "this model writes tool calls in a syntax that moezoo does not know, so it can chat only without tools"


class Dialect(Tags):
    name: str
    sign = ""  # a text that only this dialect's templates have, or a token that only its tokenizers have
    efforts: Sequence[str] = ()  # its levels of reasoning effort. With none, they are found by trying the template
    tool_role = "tool"  # under which the template is given a tool's result
    writes_late_system = False  # whether `render` shows a later system message even if the template would not
    writes_tools = False  # whether `render` shows the tools even if the template takes none
    writes_calls = False  # whether `written_calls` is used even if the template would show calls
    joins_replies = False  # whether the assistant's messages in a row must be given to the template as one
    needs_every_result = False  # whether the template goes wrong unless each call has a result
    most_messages = math.inf  # for a template whose time grows with the square of their number
    switch = "enable_thinking"  # the variable that turns its templates' reasoning on and off
    before_calls = "GAP?"  # in the grammar, where no words may come first
    starts: tuple[str, ...] = ()  # of a reply that is not in tags. By these `parse_reply` knows to use `reader`

    def __init__(self, source: str, controls: Collection[str]) -> None:
        self.source = source
        self.controls = controls

    @classmethod
    def recognises(cls, place: Container[str]) -> bool:
        """`place` is the template's source, or the tokenizer's control tokens."""
        return bool(cls.sign) and cls.sign in place

    @classmethod
    def begun_reply(cls, prompt: str) -> str | None:
        """For a dialect with `starts`: the part of the reply that this prompt ends in, if the prompt is its own."""
        return None

    @property
    def reasons(self) -> bool:
        return self.thinking[0] in self.controls or any(tag in self.source for tag in self.thinking)

    def end_tokens(self) -> Sequence[str]:
        """Those at which generation stops, whether or not the checkpoint lists them."""
        return self.ends

    def knows_calls(self, probes: Probes) -> bool:
        """Several syntaxes share an opener, so a call that the template shows must also read back."""
        if not (self.openers and probes.calls_shown):
            return bool(self.openers)
        text = probes.with_calls
        start = max(text.rfind(opener, 0, text.find(CALLS[0].name)) for opener in self.openers)
        reader = self.reader({CALLS[0].name: {}}, prompt="")
        for part in Scanner(reader.markers).feed(text[start:], final=True):
            reader.read(part)
        reader.end(finished=True)
        return CALLS[0] in reader.reply.tool_calls

    def shown_tool(self, tool: Schema) -> Schema:
        """As the template is to be given it."""
        return tool

    def mended_source(self) -> str | None:
        """What to run in place of a template that transformers cannot."""
        return None

    def call_id(self, given: str, name: str, index: int) -> str:
        """As the template is to be given it. `index` counts the calls of the whole conversation."""
        return given

    def written_calls(self, calls: list[Schema]) -> str:
        """As the model wrote them, for a template that shows only content."""
        raise ValueError(UNKNOWN_CALLS)

    def render(
        self, apply: Apply, messages: list[Schema], tools: list[Schema], variables: dict[str, Json], start: Schema
    ) -> str:
        """The prompt. `start` is the assistant's message that the reply goes on with, or is empty."""
        if start.get("content"):  # the template opens the message, but it might strip the text
            opening, found, _ = apply([*messages, start | dict(content=MARK)], tools).partition(MARK)
            if not found:
                raise ValueError("this model's chat template does not show the assistant's last message")
            return opening + start["content"]
        text = apply(messages, tools)
        if not start:
            return text
        opener, closer = self.thinking
        if not self.reasons or text.rstrip().endswith(closer):
            raise ValueError("the assistant's last message holds only reasoning, but the model is not to reason")
        return text + ("" if text.rstrip().endswith(opener) else opener) + start["thinking"]

    def reader(
        self, parameters: dict[str, Schema], prompt: str, continued: Continued = None, verbatim: bool = False
    ) -> Reader:
        """`parameters` has each tool's schema. With `verbatim` the answer is JSON, and no marker in it counts."""
        markers = (self.thinking if self.reasons else ()) + (self.call_markers() if parameters else ())
        if not markers:
            return Reader({}, trims=False)
        reader = TagReader(parameters, markers, [type(self)], verbatim)
        reader.is_reasoning = continued == "reasoning" or (self.reasons and prompt.rstrip().endswith(self.thinking[0]))
        return reader

    def reasoning_ends(self, has_begun: bool, has_tools: bool) -> list[str]:
        """The texts among which the model must choose when its budget of reasoning is spent."""
        return [self.thinking[1]]

    def reply_grammar(self, grammar: Grammar, prompt: str, continued: Continued) -> str:
        """The expression for a whole reply. Its reasoning stays free."""
        schema = grammar.constraints.schema
        ways = []
        if grammar.may_answer:
            ways.append("TEXT" if schema is None else f"GAP? {grammar.json(schema)}")
        if grammar.functions:
            opener = self.openers[0]
            words_first = grammar.may_answer and schema is None
            opening = grammar.text_until(opener) if words_first else f"{self.before_calls} {grammar.mark(opener)}"
            ways.append(f"{opening} {self.calls_grammar(grammar)}")
        opener, closer = self.thinking
        if not self.reasons or continued == "content" or prompt.rstrip().endswith(closer):
            return either(ways)
        if continued or prompt.rstrip().endswith(opener):
            return f"{grammar.text_until(closer)} {either(ways)}"
        return f"(GAP? {grammar.mark(opener)} {grammar.text_until(closer)})? {either(ways)}"

    def calls_grammar(self, grammar: Grammar) -> str:
        """The expression for what follows the first opener."""
        raise ValueError(UNKNOWN_CALLS)


def with_schema(description: Json, schema: Schema) -> str:
    """For a schema that the template would not show in full."""
    return f"{description} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()

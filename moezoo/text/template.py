"""From a conversation to a prompt. Templates differ in what they can show, so the history is fitted to each."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Literal

from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from moezoo.engine.entry import shared_length
from moezoo.text.calls import ToolCall
from moezoo.text.dialects import DIALECTS, find_dialect
from moezoo.text.dialects.base import UNKNOWN_CALLS
from moezoo.text.effort import EFFORTS, nearest
from moezoo.text.grammar import Constraints, Grammar
from moezoo.text.images import Attachment
from moezoo.text.probes import MARK, Probes
from moezoo.text.reader import Continued
from moezoo.text.schemas import Json, Schema
from moezoo.text.vocabulary import Vocabulary

NO_RESULT = "[this call has no result]"
CALL_MARK = MARK[::-1]  # `Dialect.render` may use MARK in the same prompt
# As variables these would reach transformers itself, and one of them is a template.
RESERVED = {
    "messages",
    *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
} - {"documents"}


@dataclass
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, ToolCall]] = field(default_factory=list)  # each with its id
    call_id: str = ""  # that a tool's message answers
    name: str = ""  # of the speaker, or of the tool
    images: tuple[Attachment, ...] = ()  # whose marks are in the content


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Schema] = field(default_factory=list)  # each with a name, and perhaps a description and parameters
    variables: dict[str, Json] = field(default_factory=dict)  # for the template
    response_format: Schema | None = None  # a schema, and perhaps a name and a description
    continues: bool = False  # whether the reply goes on with a last message that is the assistant's
    thinking_budget: int | None = None  # the most tokens of reasoning
    late_tools: frozenset[str] = frozenset()  # those of `tools` that a message describes, and the template does not

    @property
    def listed_tools(self) -> list[Schema]:
        return [tool for tool in self.tools if tool["name"] not in self.late_tools]

    @property
    def continued(self) -> Continued:
        last = self.messages[-1]
        if not self.continues or last.role != "assistant":
            return None
        return "content" if last.content else "reasoning" if last.reasoning else None


def thinking_variables(effort: str | None, think: bool | None = None) -> dict[str, Json]:
    """`effort` is one of EFFORTS. `Template.render` takes the nearest level that its template has."""
    variables: dict[str, Json] = {}
    if effort is not None:
        variables = dict(reasoning_effort=effort, enable_thinking=effort != "none")
    return variables if think is None else variables | dict(enable_thinking=think)


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.source = str(tokenizer.chat_template or "")
        self.dialect = find_dialect(self.source, self.vocabulary.controls)
        self.takes_tools = "tools" in self.source or self.dialect.writes_tools
        self._mended_source = self.dialect.mended_source()
        self._probes = Probes(self._apply, self.dialect.call_id)

    def end_tokens(self, configured: int | Sequence[int] | None) -> list[int]:
        """The model's own, and those that end a turn in its dialect."""
        configured = self.tokenizer.eos_token_id if configured is None else configured
        listed = [] if configured is None else [configured] if isinstance(configured, int) else list(configured)
        controls = self.vocabulary.controls
        return sorted({*listed, *(controls[end] for end in self.dialect.end_tokens() if end in controls)})

    def render(self, chat: Chat) -> str:
        """The prompt, for `Vocabulary.encode`. A template's refusal is a ValueError."""
        if not self.source:
            raise ValueError("this model has no chat template, so it can only continue a text")
        if chat.tools and not self.takes_tools:
            raise ValueError("this model's chat template takes no tools")
        if chat.tools and not self.dialect.knows_calls(self._probes):
            raise ValueError(UNKNOWN_CALLS)
        if reserved := RESERVED & chat.variables.keys():
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        quoted = self.vocabulary.quoted
        variables = self._variables(chat)
        messages = chat.messages
        begun = messages[-1] if chat.continues and messages[-1].role == "assistant" else None
        if begun and (begun.calls or len(messages) == 1):
            raise ValueError(
                "the assistant's last message can be continued only if it follows another and has no calls"
            )
        fitted = self._fitted(self._with_format(messages[:-1] if begun else messages, chat.response_format))
        if len(fitted) > (most := self.dialect.most_messages):
            raise ValueError(f"this model's chat template is too slow for more than {most:,} messages and results")
        fields = [self._fields(message) for message in fitted]
        tools = [dict(type="function", function=quoted(self.dialect.shown_tool(tool))) for tool in chat.listed_tools]
        start = self._fields(begun) if begun and chat.continued else {}
        return self.dialect.render(
            partial(self._apply_with_words, variables=variables), fields, tools, variables, start
        )

    def grammar(
        self, prompt: str, functions: dict[str, Schema], constraints: Constraints, continued: Continued = None
    ) -> str:
        """`functions` are from `callable_functions`."""
        if continued == "content" and (constraints.schema is not None or constraints.tool_choice == "required"):
            raise ValueError(
                "the assistant's last message cannot be continued under a response format or a required call"
            )
        grammar = Grammar(self.vocabulary.controls, functions, constraints)
        return grammar.text(self.dialect.reply_grammar(grammar, prompt, continued))

    def boundaries(self, ids: list[int]) -> list[int]:
        """The lengths of a prompt that end with a control token of a message's start or end.

        Two prompts that agree up to one of them agree on whole messages, since no client's text holds such a token.
        """
        # As one text, since a token may be only a part of a marker.
        inner = " ".join(tag for dialect in DIALECTS.values() for tag in dialect.thinking + dialect.call_markers())
        controls = {token for text, token in self.vocabulary.controls.items() if text not in inner}
        return [index + 1 for index, token in enumerate(ids) if token in controls]

    def branch_points(self, chat: Chat, ids: list[int], encode: Callable[[str], list[int]] | None = None) -> list[int]:
        """The lengths of this prompt that later ones will share: the next turn's, and another conversation's.

        A template rewrites a reply once a user has answered it: the reasoning goes, back to the last user's message.
        """
        next_turn = [*chat.messages, Message("assistant", "."), Message("user", ".")]
        another = [*chat.messages[: leading_system(chat.messages)], Message("user", "\N{SECTION SIGN}")]
        lengths = []
        for messages in (next_turn, another):
            try:
                text = self.render(replace(chat, messages=messages, continues=False))
                later = (encode or self.vocabulary.encode)(text)
            except ValueError:  # the template insists on some order of roles
                continue
            lengths.append(shared_length(later, ids))
        return lengths

    def _variables(self, chat: Chat) -> dict[str, Json]:
        variables = self.vocabulary.quoted(chat.variables)
        effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
        if effort in EFFORTS and (levels := self.dialect.efforts or self._probes.efforts):
            variables["reasoning_effort"] = nearest(effort, levels)
        if chat.response_format and self._probes.shows_format:
            variables["response_format"] = self.vocabulary.quoted(chat.response_format["schema"])
        return variables

    def _apply(self, messages: list[Schema], tools: list[Json], variables: dict[str, Json]) -> str:
        if "enable_thinking" in variables:
            variables = {self.dialect.switch: variables["enable_thinking"]} | variables
        options: Schema = dict(chat_template=self._mended_source, add_generation_prompt=True, tokenize=False)
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=tools or None, **options, **variables))
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the model's chat template failed: {error}") from error

    def _apply_with_words(self, messages: list[Schema], tools: list[Json], variables: dict[str, Json]) -> str:
        """Some templates drop the words before a call, or show them after its result. They are put in afterwards."""
        places = [place for place, own in enumerate(messages) if own["content"] and "tool_calls" in own]
        if not (places and self.dialect.openers) or self._probes.shows_words_before_calls:
            return self._apply(messages, tools, variables)
        marked = list(messages)
        for place in places:
            first, *others = messages[place]["tool_calls"]
            function = first["function"] | dict(name=CALL_MARK + first["function"]["name"])
            first = first | dict(function=function)
            marked[place] = messages[place] | dict(content="", tool_calls=[first, *others])
        *texts, rest = self._apply(marked, tools, variables).split(CALL_MARK)
        cuts = [text.rpartition(self.dialect.openers[0]) for text in texts]
        if len(cuts) != len(places) or not all(opener for _, opener, _ in cuts):
            raise ValueError("this model's chat template does not show the assistant's words before a tool call")
        words = [messages[place]["content"] for place in places]
        return "".join(head + own + opener + tail for (head, opener, tail), own in zip(cuts, words, strict=True)) + rest

    def _with_format(self, messages: list[Message], form: Schema | None) -> list[Message]:
        """Under the headings that GPT-OSS was trained on. A model that is only forced into a schema cannot plan."""
        if form is None:
            return messages
        lines = [f"// {form['description']}"] if form.get("description") else []
        if not self._probes.shows_format:
            heading = f"# Response Formats\n\n## {form.get('name') or 'response'}\n"
            schema = json.dumps(form["schema"], ensure_ascii=False)
            lines = [heading, *lines, schema, "\nAnswer with JSON that fits this schema."]
        place = leading_system(messages)
        if (
            not place
            and self._probes.has_default_system
            and self._probes.shows_late_system
            and messages[0].role == "user"
        ):
            place = 1  # a first message would replace the template's own, which tells Granite how to call tools
        return [*messages[:place], Message("system", "\n".join(lines)), *messages[place:]] if lines else messages

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """Late system messages stay in place: moving them to the front would spoil every cached prefix."""
        if any(message.role != "assistant" and (message.calls or message.reasoning) for message in messages):
            raise ValueError("only the assistant's messages can have tool calls or reasoning")
        if any(message.role == "tool" for message in messages) and not self._probes.shows_results:
            raise ValueError("this model's chat template does not show the results of tools")
        start = leading_system(messages)
        system = "\n\n".join(map(_named, messages[:start]))
        fitted = [Message("system" if self._probes.shows_system else "user", system)] if start else []
        indices = count()
        names = {identity: call.name for message in messages for identity, call in message.calls}
        while start < len(messages):
            message = messages[start]
            stop = start + 1
            while message.calls and stop < len(messages) and messages[stop].role == "tool":
                stop += 1
            if message.calls:
                fitted += self._exchange(message, messages[start + 1 : stop], indices)
            elif message.role == "system" and not (self.dialect.writes_late_system or self._probes.shows_late_system):
                fitted.append(replace(message, role="user"))
            elif message.role == "tool" and not self._probes.shows_stray_results:
                raise ValueError("this model's chat template shows a tool's result only directly after its call")
            elif message.role == "tool":
                fitted.append(replace(message, name=names.get(message.call_id, message.name)))
            else:
                fitted.append(message)
            start = stop
        if self._probes.insists_on_turns:
            return _joined(fitted, ("user", "assistant"))
        return _joined(fitted, ("assistant",)) if self.dialect.joins_replies else fitted

    def _exchange(self, message: Message, results: list[Message], indices: Iterator[int]) -> list[Message]:
        """Most templates show no ids, so only their order ties results to calls."""
        places = {identity: place for place, (identity, _) in enumerate(message.calls)}
        groups = [[result] for result in results]  # the results of each call
        if len(places) == len(message.calls) and all(result.call_id in places for result in results):
            groups = [[] for _ in range(max((places[result.call_id] + 1 for result in results), default=0))]
            for result in results:
                groups[places[result.call_id]].append(result)
        if self.dialect.needs_every_result:
            groups += [[] for _ in message.calls[len(groups) :]]
        calls = [(self.dialect.call_id(given, call.name, next(indices)), call) for given, call in message.calls]
        for (identity, call), group in zip(calls, groups, strict=False):
            group[:] = [replace(own, call_id=identity, name=call.name) for own in group or [Message("tool", NO_RESULT)]]
        if self._calls_shown != 1:
            return [replace(message, calls=calls), *chain.from_iterable(groups)]
        exchange = []
        for place, own in enumerate(calls):
            exchange.append(Message("assistant", calls=[own]) if place else replace(message, calls=[own]))
            exchange += groups[place] if place < len(groups) else []
        return [*exchange, *chain.from_iterable(groups[len(calls) :])]

    @property
    def _calls_shown(self) -> int:
        return 0 if self.dialect.writes_calls else self._probes.calls_shown

    def _fields(self, message: Message) -> Schema:
        quoted = self.vocabulary.quoted
        fields = dict(role=message.role, content=quoted(message.content))
        if message.reasoning:
            fields |= dict.fromkeys(("reasoning_content", "thinking"), quoted(message.reasoning))
        if message.role == "tool":
            fields["role"] = self.dialect.tool_role
            fields |= quoted(dict(tool_call_id=message.call_id, name=message.name))
        elif message.name:
            fields |= quoted(dict(name=message.name) if self._probes.shows_names else dict(content=_named(message)))
        calls = [
            quoted(dict(id=identity, type="function", function=call._asdict())) for identity, call in message.calls
        ]
        if calls and self._calls_shown:
            fields["tool_calls"] = calls
        elif calls:
            fields["content"] += self.dialect.written_calls([call["function"] for call in calls])
        return fields


def leading_system(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def _joined(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """Messages in a row from one of these roles become one. A message with calls ends its row."""
    rows: list[list[Message]] = []
    for message in messages:
        if rows and message.role in roles and message.role == rows[-1][-1].role and not rows[-1][-1].calls:
            rows[-1].append(message)
        else:
            rows.append([message])
    joined = []
    for row in rows:
        content = "\n\n".join(filter(None, map(_named, row)))
        reasoning = "\n\n".join(own.reasoning for own in row if own.reasoning)
        joined.append(Message(row[0].role, content, reasoning, row[-1].calls) if len(row) > 1 else row[0])
    return joined


def _named(message: Message) -> str:
    return f"{message.name}: {message.content}" if message.name and message.content else message.content

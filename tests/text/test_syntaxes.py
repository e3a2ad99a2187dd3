"""Every syntax of tags, from a history to a prompt and from a reply to calls, with its grammar.

Each test runs on our own small templates, and on the published ones in the folder that MOEZOO_TEST_TEMPLATES names.
"""

import functools
import json
import random
import re
import warnings

import dialects
import jsonschema
import numpy as np
import pytest

import moezoo
from moezoo.server.matchers import Matchers
from moezoo.text.calls import ToolCall
from moezoo.text.dialects import find_dialect
from moezoo.text.grammar import Constraints, callable_functions
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Message, Template, thinking_variables

PUBLISHED = {
    name: source
    for name, source in dialects.published().items()
    if find_dialect(source, ()).name not in ("harmony", "plain")  # tests/server/test_constraints.py has harmony's
}
NO_FOLDER = pytest.param(None, id="published", marks=pytest.mark.skip(reason="not run: needs MOEZOO_TEST_TEMPLATES"))
every_template = pytest.mark.parametrize("name", [*dialects.MORE_DIALECTS, *(PUBLISHED or [NO_FOLDER])])


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return dict(type="object", properties=properties, required=required, additionalProperties=False)


STRING = dict(type="string")
STRINGS = [
    "007",
    "true",
    "True",
    "null",
    '{"a": [1]}',
    "",
    " two\n\tlines \n",
    "\n",
    "é 中 😀",
    '"it\'s" \\n',
    "a<b>,:}",
]
NESTED = {"a b": [1, None, False, 'x"\n'], "é": {}, "f": [], "g": dict(h=-1e-07)}
TOOLS = [
    dict(name="say", description="Says it.", parameters=record(text=STRING)),
    dict(
        name="files.all-kinds",
        parameters=record(
            ["count"],
            count=dict(type="integer", minimum=1),
            deep=dict(type="object"),
            flag=dict(type="boolean"),
            items=dict(type="array", items=STRING),
            none=dict(type=["integer", "null"]),
            ratio=dict(type="number"),
            unit=dict(enum=["km", "7"]),
        ),
    ),
    dict(name="now"),
]
EVERY_TYPE = dict(count=3, deep=NESTED, flag=True, items=["1", " "], none=None, ratio=-2.5, unit="7")
CALLS = [
    ToolCall("files.all-kinds", EVERY_TYPE),
    ToolCall("now", {}),
    ToolCall("files.all-kinds", dict(count=1, flag=False)),
    *(ToolCall("say", dict(text=text)) for text in STRINGS),
]
USER = Message("user", "QUESTION")


@functools.cache
def template_for(name):
    if name in PUBLISHED:
        return Template(dialects.with_template(find_dialect(PUBLISHED[name], ()).name, PUBLISHED[name]))
    template = Template(dialects.tokenizer(name))
    assert template.dialect.name == name
    return template


def reply_in(template, prompt):
    """The assistant's first message, without the token that ends it."""
    dialect = template.dialect
    starts = "|".join(map(re.escape, [dialect.thinking[0], "WORDS", dialect.openers[0]]))
    ends = "|".join(map(re.escape, [*dialect.ends, "<|end_of_text|>", "<|assistant|>"]))
    return re.search(f"QUESTION.*?((?:{starts}).*?)(?:{ends})", prompt, re.DOTALL)[1]


def written(template, calls):
    """By the template itself. R1's first one shows calls only beside a content of None, which transformers removes."""
    dialect = template.dialect
    functions = [call._asdict() for call in calls]
    fields = [
        dict(id=dialect.call_id("", own["name"], index), type="function", function=own)
        for index, own in enumerate(functions)
    ]
    messages = [dict(role="user", content="QUESTION"), dict(role="assistant", content="", tool_calls=fields)]
    apply = functools.partial(
        template.tokenizer.apply_chat_template, chat_template=dialect.mended_source(), tokenize=False
    )
    try:
        prompt = apply(messages)
    except TypeError:  # it takes the arguments as text
        for own in fields:
            own["function"] = own["function"] | dict(arguments=json.dumps(own["function"]["arguments"]))
        prompt = apply(messages)
    if dialect.writes_calls and dialect.openers[0] not in prompt:
        return dialect.written_calls(functions)
    return reply_in(template, prompt + dialect.ends[0])


def from_tokens(template, tokens, tools=TOOLS, prompt="", finished=True):
    """As the server and the commands read it."""
    stream = ReplyStream.after(template, prompt, tools)
    for token in tokens:
        stream.put(token)
    stream.end(finished)
    return stream.reader.reply


def read(template, text, tools=TOOLS):
    """Whole, in pieces and as tokens, which must all agree."""
    ended = text + template.dialect.ends[0]
    with warnings.catch_warnings(action="error"):
        reply = moezoo.parse_reply(ended, tools=tools)
        for size in (1, 7):
            parser = moezoo.ReplyParser(tools=tools)
            pieces = [own for place in range(0, len(ended), size) for own in parser.feed(ended[place : place + size])]
            pieces += parser.finish()
            assert parser.reply == reply
            assert [value for kind, value in pieces if kind == "tool_call"] == reply.tool_calls
    assert from_tokens(template, template.vocabulary.encode(text), tools) == reply
    return reply


def same(calls, others):
    """Python takes True for 1."""
    return json.dumps(calls, sort_keys=True) == json.dumps(others, sort_keys=True)


@functools.cache
def matchers_for(template):
    return Matchers(template.tokenizer, dialects.VOCABULARY, template.end_tokens(None))


def compiled(template, tools=TOOLS, prompt="", **constraints):
    constraints = Constraints(**dict(strict=frozenset(tool["name"] for tool in tools)) | constraints)
    grammar = template.grammar(prompt, callable_functions(tools, constraints), constraints)
    return matchers_for(template).compiled(grammar)


def allows(template, grammar, text):
    matcher = grammar.deep_copy()
    tokens = [*template.vocabulary.encode(text), template.end_tokens(None)[0]]
    return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)


@every_template
def test_the_calls_that_a_template_writes_parse_back_and_fit_the_grammar(name):
    template = template_for(name)
    text = written(template, CALLS)
    reply = read(template, text)
    assert same(reply.tool_calls, CALLS) and not reply.content
    assert allows(template, compiled(template, tool_choice="required"), text)
    assert not allows(template, compiled(template, tool_choice="required", parallel=False), text)
    assert not allows(template, compiled(template, tool_choice="required"), "WORDS")


@every_template
def test_reasoning_and_words_come_before_the_calls(name):
    template = template_for(name)
    message = Message("assistant", "WORDS", "THOUGHT", list(zip("ab", CALLS[:2], strict=True)))
    results = [Message("tool", "done", call_id=identity) for identity in "ab"]
    prompt = template.render(Chat([USER, message, *results], TOOLS, thinking_variables("high")))
    text = reply_in(template, prompt)
    reply = read(template, text)
    assert (reply.reasoning, reply.content) == ("THOUGHT" if "THOUGHT" in prompt else "", "WORDS")
    assert same(reply.tool_calls, CALLS[:2])
    grammar = compiled(template)
    assert allows(template, grammar, text) and allows(template, grammar, "Only <b>words</b>.")
    message.content = ""
    text = reply_in(template, template.render(Chat([USER, message, *results], TOOLS, thinking_variables("high"))))
    assert allows(template, compiled(template, tool_choice="required"), text)


@every_template
def test_the_grammar_rejects_what_does_not_fit(name):
    template = template_for(name)
    grammar = compiled(template)
    wrong = [{}, dict(count=0), dict(count="x"), dict(count=1, flag=2), dict(count=1, unit="k"), dict(count=1, x=1)]
    wrong += [dict(count=1, items=[1]), dict(count=1, flag=None), dict(count=1, deep=[])]
    for call in [ToolCall("other", {}), ToolCall("now", dict(a=1)), *(ToolCall(CALLS[0].name, own) for own in wrong)]:
        assert not allows(template, grammar, written(template, [call])), call
    named = compiled(template, tool_choice="required", tool_name="say")
    assert [allows(template, named, written(template, [call])) for call in (CALLS[1], CALLS[3])] == [False, True]


SHORT = dict(type="string", minLength=1, maxLength=3)
TREE = dict(anyOf=[dict(type="null"), record([], left={"$ref": "#/$defs/tree"}, right=dict(type="boolean"))])
HARD = record(
    ["code", "pair", "tree", "text"],
    code=dict(type="string", pattern="^[0-9<\n]{2}$"),
    either=dict(anyOf=[dict(enum=["True", "7"]), dict(type="integer", minimum=0, maximum=9)]),
    fixed=dict(enum=[[1, "a"], {"k,": None}, False]),
    free=dict(type="object", additionalProperties=dict(type="boolean")),
    pair=dict(type="array", prefixItems=[dict(const=1)], items=SHORT, minItems=2, maxItems=3),
    short=SHORT,
    text=STRING,
    tree={"$ref": "#/$defs/tree"},
) | {"$defs": dict(tree=TREE)}


@every_template
def test_what_the_grammar_generates_reads_back_as_a_valid_call(name):
    """The writer often tries to spell one of the syntax's own markers, and goes on with it as far as it may."""
    template = template_for(name)
    tools = [dict(name="f", parameters=HARD)]
    prompt = template.dialect.thinking[1]
    grammar = compiled(template, tools, prompt, tool_choice="required")
    ends = template.end_tokens(None)
    markers = [*template.dialect.call_markers(), "</parameter>\n", "\n</parameter>\n", *'"}],', "null"]
    phrases = [template.vocabulary.encode(text) for text in markers] + [ends[:1]]
    rng = random.Random(0)
    for _ in range(8):
        matcher = grammar.deep_copy()
        tokens, wanted = [], []
        while not tokens or tokens[-1] not in ends:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            wanted = wanted or (list(rng.choice(phrases)) if rng.random() < 0.7 else [])
            wanted = wanted if wanted and wanted[0] in allowed else [rng.choice(allowed)]
            tokens.append(wanted.pop(0))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 50_000
        reply = from_tokens(template, tokens[:-1], tools, prompt)
        assert reply.tool_calls and not reply.content, template.vocabulary.decode(tokens)
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, HARD)


@every_template
def test_a_reply_cut_short_gives_only_whole_calls(name):
    template = template_for(name)
    calls = [ToolCall("files.all-kinds", dict(count=12, unit="km")), ToolCall("say", dict(text="LAST one"))]
    text = written(template, calls)
    for cut in range(len(text)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            reply = moezoo.parse_reply(text[:cut], tools=TOOLS)
        assert reply.tool_calls == calls[: len(reply.tool_calls)]
        if "LAST" in text[:cut] and len(reply.tool_calls) < 2:
            assert "LAST" in reply.content and "cut off" in str(caught[0].message)


@every_template
def test_the_whole_conversation_is_shown_in_its_order(name):
    template = template_for(name)

    def asks(words, *texts):
        return Message(
            "assistant", words, calls=[(f"id{n}", ToolCall("say", dict(text=text))) for n, text in enumerate(texts)]
        )

    messages = [
        Message("system", "SYSTEM"),
        Message("user", "m01"),
        Message("assistant", "m02"),
        Message("system", "m03"),
        Message("user", "m04"),
        Message("user", "m05"),
        Message("assistant", "m06"),
        asks("m07", "m08", "m09"),
        Message("tool", "m11", call_id="id1"),
        Message("tool", "m10", call_id="id0"),
        asks("m12", "m13"),
        Message("tool", "m14", call_id="id0"),
        Message("assistant", "m15"),
        Message("user", "m16"),
    ]
    for last, count in [(16, 14), (14, 12)]:
        prompt = template.render(Chat(messages[:count], TOOLS))
        assert re.findall(r"m(\d\d)", prompt) == [f"{number:02}" for number in range(1, last + 1)]
        assert prompt.count("SYSTEM") - prompt.count("SYSTEM_PROMPT") == prompt.count("Says it.") == 1
        assert prompt.count("files.all-kinds") == 1 and "minimum" in prompt
    try:
        assert "STRAY" in template.render(Chat([USER, Message("tool", "STRAY", call_id="abcdefghi")]))
    except ValueError as error:
        assert "only directly after its call" in str(error)


@every_template
def test_the_reply_goes_on_from_where_the_thinking_switch_leaves_the_prompt(name):
    template = template_for(name)
    opener, closer = template.dialect.thinking
    on, off = (template.render(Chat([USER], variables=thinking_variables(None, think))) for think in (True, False))
    if re.search(r"enable_thinking|(if|not) thinking\b", template.source):
        assert off.rstrip().endswith(closer) and not on.rstrip().endswith(closer)
    for prompt in (on, off):
        reasons = template.dialect.reasons and not prompt.rstrip().endswith(closer)
        text = ("" if prompt.rstrip().endswith(opener) else opener) + f"\nHm.\n{closer}\n\n" if reasons else ""
        text += "[4]"
        for reply in (
            moezoo.parse_reply(text, prompt=prompt),
            from_tokens(template, template.vocabulary.encode(text), (), prompt),
        ):
            assert (reply.reasoning, reply.content) == ("Hm." if reasons else "", "[4]")
        grammar = compiled(template, [], prompt, schema=dict(type="array"))
        assert allows(template, grammar, text) and not allows(template, grammar, text.replace("[4]", "4"))


@every_template
def test_the_assistants_last_message_is_continued(name):
    messages = [Message("system", "Be brief."), USER, Message("assistant", "It is ")]
    prompt = template_for(name).render(Chat(messages, continues=True))
    assert prompt.endswith("It is ") and "Be brief." in prompt


@every_template
def test_the_token_that_a_template_puts_after_an_answer_ends_the_turn(name):
    template = template_for(name)
    after = template.render(Chat([USER, Message("assistant", "WORDS"), USER])).partition("WORDS")[2].lstrip()
    if after.startswith("<|end_of_text|>"):  # Granite's, which its checkpoints list
        assert moezoo.parse_reply("WORDS<|end_of_text|>").content == "WORDS"
    else:
        assert template.vocabulary.encode(after)[0] in template.end_tokens([])


@pytest.mark.parametrize("name", dialects.MORE_DIALECTS)
def test_a_string_may_spell_the_syntax_in_plain_letters(name):
    template = template_for(name)
    dialect = template.dialect
    texts = [f"a {marker} b" for marker in (*dialect.call_markers(), *dialect.thinking, *dialect.ends)]
    calls = [ToolCall("say", dict(text=text)) for text in texts]
    calls.append(
        ToolCall("files.all-kinds", dict(count=1, items=["".join(texts), "]</parameter></invoke></function>"]))
    )
    text = written(template, [ToolCall(own.name, template.vocabulary.quoted(own.arguments)) for own in calls])
    assert from_tokens(template, template.vocabulary.encode(text)).tool_calls == calls
    assert allows(template, compiled(template), text)


@pytest.mark.parametrize("name", [name for name in dialects.MORE_DIALECTS if name != "gemma"])  # its quotes cannot nest
def test_a_string_may_quote_whole_calls(name):
    template = template_for(name)
    calls = [ToolCall("say", dict(text=f"Write {written(template, CALLS[1:4])} now.")), CALLS[2]]
    reply = read(template, written(template, calls))
    assert (reply.content, reply.tool_calls) == ("", calls)


@pytest.mark.parametrize("name", dialects.MORE_DIALECTS)
def test_a_damaged_reply_reads_the_same_however_it_is_cut(name):
    template = template_for(name)
    whole = written(template, CALLS[1:5])
    rng = random.Random(0)
    for _ in range(60):
        start = rng.randrange(len(whole))
        text = (
            whole[:start]
            + rng.choice([*template.dialect.call_markers(), *'"{\n', ""])
            + whole[start + rng.randrange(9) :]
        )
        parser = moezoo.ReplyParser(tools=TOOLS)
        with warnings.catch_warnings(action="ignore"):
            for place in range(0, len(text), 3):
                parser.feed(text[place : place + 3])
            parser.finish()
            assert parser.reply == moezoo.parse_reply(text, tools=TOOLS), text


@pytest.mark.parametrize("name", ["qwen-xml", "minimax", "dsml-v4", "gemma"])
def test_a_strict_tool_is_refused_by_what_cannot_be_enforced(name):
    template = template_for(name)
    for rule, word in [(dict(type="array", uniqueItems=True), "uniqueItems"), (STRING | dict(format="hue"), "hue")]:
        tools = [dict(name="f", parameters=record(a=rule))]
        with pytest.raises(ValueError, match=f"cannot be enforced.*{word}"):
            compiled(template, tools)
        text = written(template, [ToolCall("f", dict(a="x" if word == "hue" else [1, 1]))])
        assert allows(template, compiled(template, tools, tool_choice="required", strict=frozenset()), text)


@pytest.mark.parametrize("name", ["qwen-xml", "minimax", "dsml"])
def test_a_key_that_would_end_its_tag_is_refused(name):
    with pytest.raises(ValueError, match="cannot write the key"):
        compiled(template_for(name), [dict(name="f", parameters=record(**{'a">b': STRING}))])


@pytest.mark.parametrize("name", ["qwen-xml", "minimax", "dsml"])
def test_a_string_of_bounded_length_ends_and_cannot_seem_to_end_early(name):
    template = template_for(name)
    elements = template.dialect.call_readers[0].elements
    grammar = compiled(template, [dict(name="say", parameters=record(text=STRING | dict(maxLength=5000)))])
    end = elements.argument_end
    cases = {"<b>a</b> <<": True, f"a{end} b": True, f"a{end}\nb": False, f"a{end}{elements.call_end}": False}
    cases |= {f"{elements.argument}{elements.call}": True, f"{elements.call}{elements.argument}": False}
    assert {
        text: allows(template, grammar, written(template, [ToolCall("say", dict(text=text))])) for text in cases
    } == cases


def test_gemma_takes_any_choice_among_many_arguments():
    template = template_for("gemma")
    tools = [dict(name="f", parameters=record(["p500"], **{f"p{n}": dict(type="integer") for n in range(1000)}))]
    constraints = Constraints("required")
    grammar = matchers_for(template).checked(template.grammar("", callable_functions(tools, constraints), constraints))
    cases = {"p500:1": True, "p0:1,p500:1,p999:1": True, "p0:1": False, ",p500:1": False, "p500:1,p500:1": False}
    assert {text: allows(template, grammar, f"<|tool_call>call:f{{{text}}}<tool_call|>") for text in cases} == cases

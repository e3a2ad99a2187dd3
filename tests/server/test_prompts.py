"""The model is shown what the client sent, and what cannot be shown is refused by name."""

import json
import random

import dialects
import pytest
from serving import model_for, serving

from moezoo.text.calls import ToolCall
from moezoo.text.template import Chat, Message, Template, thinking_variables

HI = [dict(role="user", content="Hi")]
USER = Message("user", "Hi")
CITY = dict(type="object", properties=dict(city=dict(enum=["Oslo"])), required=["city"], additionalProperties=False)
TOOL = dict(name="weather", parameters=CITY)
LIMITS = {"/v1/responses": "max_output_tokens"}


@pytest.fixture(scope="module")
def servers(checkpoint):
    model = model_for(checkpoint)
    with serving(model, "glm") as glm, serving(model, "harmony") as harmony:
        yield dict(glm=glm, harmony=harmony)


def order_for(live, path, body):
    worker = live.service.worker
    orders = []
    submit = worker.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "submit", lambda pairs: (orders.append(pairs[0][0]), submit(pairs)))
        status, text = live.raw(path, {LIMITS.get(path, "max_tokens"): 1} | body)
    assert status == 200, text
    return orders[0]


def prompt_for(live, path="/v1/chat/completions", **body):
    return live.service.vocabulary.decode(order_for(live, path, body).ids)


def template_of(source, dialect="glm"):
    return Template(dialects.with_template(dialect, source))


def falling_back(levels, default):
    """Like GLM's, it takes a level that it lacks for its default."""
    return f"{{{{ (reasoning_effort if reasoning_effort in {levels} else '{default}') | capitalize }}}}"


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (falling_back(["high"], "max"), "High High High High High Max Max"),
        (falling_back(["low", "high"], "max"), "Low Low Low High High Max Max"),
        ("{{ reasoning_effort or 'medium' }}", "low low low medium high high high"),
        ("{{ 'utmost' if reasoning_effort == 'max' else 'usual' }}", "usual usual usual usual usual utmost utmost"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'xhigh'] else raise_exception('no') }}",
            "low low low low xhigh xhigh xhigh",
        ),
    ],
)
def test_more_effort_is_never_less(source, shown):
    template = template_of(source)
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    assert [template.render(Chat([USER], variables=thinking_variables(own))) for own in efforts] == shown.split()
    assert template.render(Chat([USER], variables=dict(reasoning_effort="low"))) == shown.split()[2]


def test_an_earlier_answer_is_never_shown_as_reasoning():
    final = "<|channel|>final<|message|>"
    source = dialects.HARMONY.replace(final, "<|channel|>{{ 'analysis' if m.thinking else 'final' }}<|message|>")
    text = template_of(source, "harmony").render(Chat([USER, Message("assistant", "4", "Add them."), USER]))
    assert f"{final}4<|end|>" in text
    assert "analysis" not in text


def test_harmony_keeps_each_text_in_its_own_channel(servers):
    calls = [dict(id=name, function=dict(name=name, arguments="{}")) for name in ("first", "second")]
    messages = [
        *HI,
        dict(role="assistant", content="I will look.", reasoning="Hm.", tool_calls=calls),
        dict(role="tool", tool_call_id="second", content="Rain"),
        dict(role="system", content="Be brief."),
    ]
    assert prompt_for(servers["harmony"], messages=messages).partition("Hi<|end|>")[2].split("<|start|>")[1:] == [
        "assistant<|channel|>analysis<|message|>Hm.<|end|>",
        "assistant<|channel|>commentary<|message|>I will look.<|end|>",
        "assistant to=functions.first<|channel|>commentary json<|message|>{}<|call|>",
        "tool<|message|>[this call has no result]<|end|>",
        "assistant to=functions.second<|channel|>commentary json<|message|>{}<|call|>",
        "tool<|message|>Rain<|end|>",
        "developer<|message|>Be brief.<|end|>",
        "assistant",
    ]
    answered = prompt_for(servers["harmony"], messages=[*messages, dict(role="assistant", content="Wet."), *HI])
    assert "I will look." in answered and "Hm." not in answered


def test_a_long_harmony_history_is_what_the_template_gives_for_all_of_it():
    rng = random.Random(0)
    ours, theirs = [Message("system", "S"), USER], [dict(role="system", content="S"), *HI]
    for number in range(200):
        if number < 150 and rng.random() < 0.2:
            ours += [Message("assistant", f"a{number}"), USER]
            theirs += [dict(role="assistant", content=f"a{number}"), *HI]
            continue
        call = ToolCall("f", dict(n=number))
        thought = f"t{number}" if number >= 150 else ""
        ours += [Message("assistant", "", thought, [("a", call)]), Message("tool", f"r{number}", call_id="a")]
        theirs.append(dict(role="assistant", thinking=thought, tool_calls=[dict(function=call._asdict())]))
        theirs.append(dict(role="tool", content=f"r{number}"))
    tokenizer = dialects.tokenizer("harmony")
    tool = TOOL | dict(description="d")
    expected = tokenizer.apply_chat_template(theirs, tools=[dict(type="function", function=tool)], tokenize=False)
    assert Template(tokenizer).render(Chat(ours, [tool])) == expected


def test_harmony_is_told_what_its_types_cannot_say():
    source = "<|channel|>{% set f = tools[0].function %}{{ f.description }}"
    source += "{% for p in f.parameters.properties.values() %}|{{ p.description }}{% endfor %}"
    steps = dict(type="array", items=CITY)
    properties = dict(a={"$ref": "#/$defs/city"}, b=steps | dict(description="B."), c=dict(description="C."))
    tool = dict(name="f", description="F.", parameters={"properties": properties, "$defs": dict(city=CITY)})
    whole, a, b, c = template_of(source, "harmony").render(Chat([USER], [tool])).split("|")[2:]
    assert (json.dumps(CITY) in whole, "#/$defs/city" in a, json.dumps(steps) in b, c) == (True, True, True, "C.")


@pytest.mark.parametrize("as_blocks", [False, True])
def test_only_the_billing_line_is_dropped(servers, as_blocks):
    text = "x-anthropic-billing-header: cc_version=1\nBe brief.\nBe kind."
    system = [dict(type="text", text=text)] if as_blocks else text
    prompt = prompt_for(servers["glm"], "/v1/messages", messages=HI, system=system)
    assert prompt.startswith("<|system|>Be brief.\nBe kind.<|user|>Hi")


@pytest.mark.parametrize(
    "call",
    [
        "[CALL]{{ c.function | tojson }}",
        "<tool_call><function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function></tool_call>",
        "",
    ],
)
def test_tools_are_refused_if_the_syntax_of_calls_is_unknown(call):
    source = (
        dialects.TOOLS + "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}"
        "<|im_end|>{% endfor %}"
    )
    template = template_of(source.replace("CALL", call), "hermes")
    with pytest.raises(ValueError, match="syntax that moezoo does not know"):
        template.render(Chat([USER], [TOOL]))
    assert template.render(Chat([USER])) == "Hi<|im_end|>"
    assert template.end_tokens([]) == [256]
    known = template_of(source.replace("CALL", "<tool_call>{{ c.function | tojson }}</tool_call>"), "hermes")
    assert "weather" in known.render(Chat([USER], [TOOL]))


def test_a_role_that_the_template_drops_is_not_lost():
    source = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }};{% endfor %}"
    template = template_of(source, "hermes")
    assert template.render(Chat([Message("system", "Be brief."), USER])) == "Be brief.;Hi;"
    with pytest.raises(ValueError, match="does not show the results of tools"):
        template.render(Chat([USER, Message("tool", "Rain")]))


BEGUN = [*HI, dict(role="assistant", content="My favourite is ")]


@pytest.mark.parametrize(
    ("dialect", "opening", "end"),
    [("glm", "<|assistant|></think>", "<|user|>"), ("harmony", "assistant<|channel|>final<|message|>", "<|return|>")],
)
def test_the_assistants_last_message_is_continued(servers, dialect, opening, end):
    live = servers[dialect]
    for path, key in [("/v1/chat/completions", "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")]:
        assert prompt_for(live, path, **{key: BEGUN}).endswith(f"{opening}My favourite is ")
    tools = [dict(type="function", function=TOOL | dict(strict=True))]
    with live.says(f" blue.{end}"):
        assert live.chat(BEGUN).choices[0].message.content == " blue."
        assert live.chat(BEGUN, tools=tools).choices[0].message.content == " blue."
        assert live.anthropic.messages.create(model="", messages=BEGUN, max_tokens=9).content[0].text == " blue."
        assert live.openai.responses.create(model="", input=BEGUN).output_text == " blue."
    new_turn = prompt_for(live, messages=BEGUN, continue_final_message=False)
    assert "My favourite is <|" in new_turn
    assert prompt_for(live, "/v1/responses", input=[*HI, BEGUN[1] | dict(status="completed")]) == new_turn


@pytest.mark.parametrize(
    ("dialect", "rest"),
    [("glm", "</think>{}<|user|>"), ("harmony", "<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>")],
)
def test_reasoning_that_was_begun_is_continued(servers, dialect, rest):
    live = servers[dialect]
    messages = [*HI, dict(role="assistant", reasoning_content="First,")]
    assert prompt_for(live, messages=messages).endswith(("<think>First,", "analysis<|message|>First,"))
    with live.says(f" think.{rest}"):
        message = live.chat(messages, response_format=dict(type="json_object")).choices[0].message
    assert (message.reasoning_content, message.content) == (" think.", "{}")


def test_the_model_is_shown_the_schema(servers):
    named = dict(name="place", description="Where it rains", schema=CITY)
    form = dict(type="json_schema", **named)
    for live in servers.values():
        for path, body in {
            "/v1/chat/completions": dict(messages=HI, response_format=dict(type="json_schema", json_schema=named)),
            "/v1/responses": dict(input=HI, text=dict(format=form)),
            "/v1/messages": dict(messages=HI, output_config=dict(format=form)),
        }.items():
            system = prompt_for(live, path, **body).partition("Hi")[0]
            assert f"## place\n\n// Where it rains\n{json.dumps(CITY)}" in system


def test_the_schema_takes_the_templates_own_field_and_spares_its_own_system_prompt():
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    chat = Chat([USER], response_format=dict(schema=CITY))
    own_field = template_of("{{ response_format | tojson if response_format }}" + turns)
    assert own_field.render(chat) == f"{json.dumps(CITY)}<user>Hi"
    text = template_of("{% if messages[0].role != 'system' %}<system>You are tiny.{% endif %}" + turns).render(chat)
    assert text.startswith("<system>You are tiny.<user>Hi<system>") and json.dumps(CITY) in text


def test_names_refusals_examples_and_descriptions_are_shown(servers):
    live = servers["glm"]
    refusals = [dict(refusal="No."), dict(content=[dict(type="refusal", refusal="Never.")])]
    messages = [*HI, *(dict(role="assistant", **own) for own in refusals), HI[0] | dict(name="ann")]
    assert prompt_for(live, messages=messages).endswith(
        "No.<|assistant|></think>Never.<|user|>ann: Hi<|assistant|><think>"
    )
    tools = [dict(name="f", input_schema=CITY, input_examples=[dict(city="Bergen")])]
    assert "Bergen" in prompt_for(live, "/v1/messages", messages=HI, tools=tools)
    tools = [dict(type="namespace", name="sky", description="About the sky", tools=[TOOL]), dict(type="web_search")]
    prompt = prompt_for(live, "/v1/responses", input=HI, tools=tools, text=dict(verbosity="low"))
    assert "About the sky" in prompt and "brief" in prompt


CALL = dict(id="a", function=dict(name="f", arguments="{}"))


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", dict(messages=[HI[0] | dict(tool_calls=[CALL])]), "only the assistant's"),
        ("/v1/chat/completions", dict(messages=[*HI, dict(role="assistant", tool_calls=[CALL])]), "has no calls"),
        ("/v1/responses", dict(input=[dict(type="item_reference", id="a")]), "stores no responses"),
        ("/v1/chat/completions", dict(messages=BEGUN, response_format=dict(type="json_object")), "cannot be continued"),
        ("/v1/chat/completions", dict(messages=HI, tools=[dict(function=TOOL)] * 2), "two tools are named weather"),
        ("/v1/responses", dict(input=HI, tools=[dict(type="file_search")]), "file_search"),
        ("/v1/responses", dict(input=HI, tools=[TOOL | dict(type=["function"])]), "type must be a string"),
        ("/v1/responses", dict(input=HI, tools=[dict(type="namespace", name="n", tools=TOOL)]), "list of tools"),
        ("/v1/responses", dict(input=HI, text=dict(format=dict(schema=CITY))), "needs the type json_schema"),
    ],
)
def test_what_cannot_be_shown_is_refused(servers, path, body, words):
    status, text = servers["glm"].raw(path, {LIMITS.get(path, "max_tokens"): 1} | body)
    assert status == 400 and words in text


def test_a_tool_that_is_left_out_is_logged_once(servers, caplog):
    for _ in range(2):
        assert "weather" in prompt_for(servers["glm"], "/v1/responses", input=HI, tools=[dict(type="abacus"), TOOL])
    assert caplog.text.count("abacus") == 1


def test_nearby_seeds_share_no_choice(servers):
    def texts(seed, n):
        return [own.text for own in servers["glm"].complete("Hi", seed=seed, n=n, max_tokens=12).choices]

    seven = texts(7, 4)
    assert len({*seven, *texts(8, 4)}) == 8
    assert (texts(7, 4), texts(7, 1)) == (seven, seven[:1])


def test_boundaries_follow_the_control_tokens_of_messages(servers):
    call = dict(id="a", function=dict(name="f", arguments='{"k": "v"}'))
    messages = [dict(role="user", content="a<|user|>b"), dict(role="assistant", tool_calls=[call]), *HI]
    order = order_for(servers["glm"], "/v1/chat/completions", dict(messages=messages))
    spans = zip([0, *order.boundaries], order.boundaries, strict=False)
    assert [servers["glm"].service.vocabulary.decode(order.ids[start:stop]) for start, stop in spans] == [
        "<|user|>",
        "a<|user|>b<|assistant|>",
        "</think><tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call><|user|>",
        "Hi<|assistant|>",
    ]

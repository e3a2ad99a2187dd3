"""What single dialects do to a conversation, so that their templates show it as the model was trained to see it."""

import json
import re

import dialects
import pytest

from moezoo.text.calls import ToolCall
from moezoo.text.effort import EFFORTS
from moezoo.text.template import NO_RESULT, Chat, Message, Template, thinking_variables

USER = Message("user", "Hi")
ROUND = [
    Message("assistant", calls=[("call_1", ToolCall("f", {})), ("call_2", ToolCall("g", {}))]),
    Message("tool", "G", call_id="call_2"),
    Message("tool", "F", call_id="call_1"),
]


def render(dialect, messages, source=None, **fields):
    tokenizer = dialects.with_template(dialect, source) if source else dialects.tokenizer(dialect)
    return Template(tokenizer).render(Chat(messages, **fields))


def test_kimis_ids_name_the_tool_and_count_through_the_conversation():
    prompt = render("kimi", [USER, *ROUND, *ROUND])
    ids = ["functions.f:0", "functions.g:1", "functions.f:2", "functions.g:3"]
    assert re.findall(r"begin\|>([\w.:]+)", prompt) == ids
    assert re.findall(r"tool:(\S+) gave (.)", prompt) == list(zip(ids, "FGFG", strict=True))


def test_a_kimi_template_may_keep_its_ids_in_a_list():
    source = "{% set seen = namespace(ids=[]) %}" + dialects.KIMI
    source = source.replace("{{ c.id }}", "{% set own = c.id %}{% set _ = seen.ids.append(own) %}{{ own }}")
    source = source.replace("{{ m.tool_call_id }}", "{% set own = seen.ids.pop(0) %}{{ own }}")
    assert render("kimi", [USER, *ROUND], source) == render("kimi", [USER, *ROUND])


def test_mistrals_ids_have_nine_characters_and_stay_as_the_conversation_grows():
    own = Message("assistant", calls=[("abcDEF123", ToolCall("f", {}))])
    prompt = render("mistral", [USER, *ROUND, *ROUND, own, Message("tool", "F", call_id="abcDEF123")])
    ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(ids)) == 5 and ids[-1] == "abcDEF123"
    assert re.findall(r"tool:(\w+) gave (.)", prompt) == list(zip(ids, "FGFGF", strict=True))
    assert prompt.startswith(render("mistral", [USER, *ROUND]))


def test_a_template_with_no_tools_or_system_role_chats_and_refuses_tools():
    source = dialects.TAKING_TURNS + "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    source += "[INST]{{ m.content }}{% endfor %}"
    messages = [Message("system", "Be brief."), USER, Message("assistant", "Yes"), Message("system", "Late."), USER]
    assert render("mistral", messages, source) == "[INST]Be brief.\n\nHi[INST]Yes[INST]Late.\n\nHi"
    with pytest.raises(ValueError, match="takes no tools"):
        render("mistral", [USER], source, tools=[dict(name="f")])
    with pytest.raises(ValueError, match="syntax that moezoo does not know"):
        render("mistral", [USER, ROUND[0]], source)


def test_deepseek_is_told_its_tools_and_their_syntax_after_the_system_prompt():
    tool = dict(name="f", description="Is </think> a token?", parameters=dict(type="object"))
    for dialect, is_fenced in [("deepseek", False), ("deepseek-fenced", True)]:
        system = render(dialect, [Message("system", "Be brief."), USER], tools=[tool]).partition("user:")[0]
        assert "Be brief.\n\n## Tools" in system and 'Parameters: {"type": "object"}' in system
        assert ("```json" in system, "</think>" in system) == (is_fenced, False)


def test_a_call_without_a_result_gets_a_note_where_the_template_counts_them():
    messages = [USER, ROUND[0], ROUND[2]]
    assert [NO_RESULT in render(dialect, messages) for dialect in ("dsml", "gemma", "kimi")] == [True, True, False]


def test_the_highest_efforts_reach_a_template_whose_switch_has_another_name():
    prompts = {level: render("dsml-v4", [USER], variables=thinking_variables(level)) for level in EFFORTS}
    assert [level for level, prompt in prompts.items() if "Think hard." in prompt] == ["xhigh", "max"]
    assert render("dsml-v4", [USER], variables=dict(thinking=False, enable_thinking=True)).endswith("</think>")


@pytest.mark.parametrize(
    ("properties", "is_added"),
    [
        (dict(a=dict(type="string", enum=["x"]), b=dict(type="array", items=dict(type="integer"))), False),
        (dict(description=dict(type="string")), True),
        (dict(a=dict(type="array", items=dict(type="object", properties=dict(type=dict(type="string"))))), True),
        (dict(a=dict(type="integer", enum=[1])), True),
        (dict(a={"$ref": "#"}), True),
    ],
)
def test_gemma_is_told_what_its_template_drops_of_a_schema(properties, is_added):
    parameters = dict(type="object", properties=properties, additionalProperties=False)
    source = "<|tool_call>{{ tools[0].function.description }}"
    prompt = render("gemma", [USER], source, tools=[dict(name="f", description="F.", parameters=parameters)])
    assert prompt == "<|tool_call>F." + (f" JSON Schema: {json.dumps(parameters)}" if is_added else "")


def test_gemmas_reasoning_is_continued_in_its_channel():
    messages = [USER, Message("assistant", reasoning="First,")]
    prompt = render("gemma", messages, variables=thinking_variables("high"), continues=True)
    assert prompt.endswith("assistant:<|channel>thought\nFirst,")


def test_results_are_named_by_their_place_if_ids_repeat():
    calls = Message("assistant", calls=[("", ToolCall("f", {})), ("", ToolCall("g", {}))])
    prompt = render("gemma", [USER, calls, Message("tool", "F"), Message("tool", "G")])
    assert re.findall(r"(.) gave (.)", prompt) == [("f", "F"), ("g", "G")]


def test_a_result_that_the_template_would_drop_is_refused():
    source = dialects.GEMMA.replace("{{ m.name }} gave {{ m.content }}", "{{ m.content if loop.previtem.tool_calls }}")
    with pytest.raises(ValueError, match="only directly after its call"):
        render("gemma", [USER, Message("tool", "F")], source)


def test_a_history_too_long_for_a_quadratic_template_is_refused():
    with pytest.raises(ValueError, match="more than 1,024 messages"):
        render("gemma", [USER] * 1025)


def test_a_token_inside_a_marker_is_no_boundary_between_messages():
    template = Template(dialects.tokenizer("gemma"))
    ids = template.vocabulary.encode(template.render(Chat([USER])))
    tokens = [template.vocabulary.decode([ids[length - 1]]) for length in template.boundaries(ids)]
    assert tokens == ["<|turn>", "<turn|>", "<|turn>"]

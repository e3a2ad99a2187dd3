"""What coding agents send and need: late tools, unknown fields, streamed calls, budgets, the log and the recipes."""

import json
import logging
import random
import re
import subprocess

import dialects
import openai
import pytest
import tiny
from helpers import prompt
from serving import command, last_prompt, model_for, serving, wait_until

from moezoo.cli.recipes import recipe
from moezoo.server import log

HI = [dict(role="user", content="Hi")]
TEXT = dict(type="object", properties=dict(text=dict(type="string")), required=["text"])
WRITE = dict(name="write", parameters=TEXT)
CHAT_TOOLS = [dict(type="function", function=WRITE)]
CALL = "<tool_call>write<arg_key>text</arg_key><arg_value>" + 'say "é"\n' * 9


@pytest.fixture(scope="module")
def model(checkpoint):
    return model_for(checkpoint)


@pytest.fixture(scope="module")
def glm(model):
    with serving(model, "glm") as live:
        yield live


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "_noted", set())
    caplog.set_level(logging.INFO, "moezoo")
    return caplog


def streamed_arguments(live):
    """Each protocol's runs of arguments, and why the reply ended."""
    chunks = [chunk.choices[0] for chunk in live.chat(tools=CHAT_TOOLS, stream=True)]
    yield [call.function.arguments for own in chunks for call in own.delta.tool_calls or ()], chunks[-1].finish_reason
    with live.openai.responses.stream(model="", input="Hi", tools=[WRITE | dict(type="function")]) as stream:
        events = list(stream)
    yield [own.delta for own in events if own.type.endswith("arguments.delta")], events[-1].response.status
    fields = dict(model="", messages=HI, max_tokens=999, thinking=dict(type="adaptive"))
    with live.anthropic.messages.stream(tools=[dict(name="write", input_schema=TEXT)], **fields) as stream:
        yield [own.partial_json for own in stream if own.type == "input_json"], stream.get_final_message().stop_reason


def test_arguments_stream_as_they_are_written_in_each_protocol(glm):
    with glm.says(f"</think>{CALL}</arg_value></tool_call><|observation|>"):
        runs, reasons = zip(*streamed_arguments(glm), strict=True)
    assert reasons == ("tool_calls", "completed", "tool_use")
    assert all(len(own) > 50 and json.loads("".join(own)) == dict(text='say "é"\n' * 9) for own in runs)


def test_a_streamed_call_that_never_ends_is_reported_as_cut_off(glm):
    with glm.says(f"</think>{CALL}<|observation|>"):
        runs, reasons = zip(*streamed_arguments(glm), strict=True)
    assert reasons == ("length", "incomplete", "max_tokens")
    assert not any("".join(own).endswith("}") for own in runs)


def test_a_budget_closes_the_reasoning_in_each_protocol(glm):
    with glm.says("abcdefOK<|user|>"):  # the closing tag takes the place of the f
        message = glm.chat(extra_body=dict(thinking_budget=5)).choices[0].message
        assert (message.reasoning_content, message.content) == ("abcde", "OK")
        reply = glm.openai.responses.create(model="", input="Hi", extra_body=dict(reasoning=dict(max_tokens=5)))
        assert (reply.output[0].content[0].text, reply.output_text) == ("abcde", "OK")
        thinking = dict(type="enabled", budget_tokens=5)
        blocks = glm.anthropic.messages.create(model="", messages=HI, max_tokens=99, thinking=thinking).content
        assert (blocks[0].thinking, blocks[1].text) == ("abcde", "OK")
    with glm.says("ab</think>cdefgh<|user|>"):
        assert glm.chat(extra_body=dict(thinking_token_budget=5)).choices[0].message.content == "cdefgh"


@pytest.mark.parametrize("dialect", ["glm", "harmony", "minimax", "gemma", "qwen-xml"])
@pytest.mark.parametrize("budget", [0, 7])
def test_a_model_that_would_think_for_ever_answers_under_a_schema(model, dialect, budget):
    opening = dict(harmony="<|channel|>analysis<|message|>", gemma="<|channel>thought").get(dialect, "")
    form = dict(type="json_schema", json_schema=dict(name="x", schema=dict(enum=["yes"])))
    fields = dict(thinking_budget=budget, chat_template_kwargs=dict(enable_thinking=True))
    with serving(model, dialect) as live, live.says(opening + "z" * 200):
        message = live.chat(response_format=form, max_tokens=150, extra_body=fields).choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == ("z" * budget, '"yes"')


def test_off_is_a_budget_of_nothing_where_the_template_always_thinks(model):
    with serving(model, "minimax") as live, live.says("zz<think>zzz"):
        message = live.chat(reasoning_effort="none", max_tokens=6).choices[0].message
        assert last_prompt(live).endswith("<think>")
    assert not hasattr(message, "reasoning_content") and message.content.endswith("zzz")


def test_a_budget_never_cuts_a_call(model):
    call = '<|channel|>analysis to=functions.write<|message|>{"text": "a long one"}<|call|>'
    with serving(model, "harmony") as live, live.says(call):
        (made,) = live.chat(tools=CHAT_TOOLS, reasoning_effort="none").choices[0].message.tool_calls
    assert json.loads(made.function.arguments) == dict(text="a long one")


def test_a_tool_that_is_loaded_late_is_shown_there_and_can_be_called(glm):
    search, late = dict(name="search", input_schema=TEXT), dict(name="write", input_schema=TEXT, defer_loading=True)
    fields = dict(model="", max_tokens=200, tools=[search, late])
    glm.anthropic.messages.create(messages=HI, **fields | dict(max_tokens=1))
    before = last_prompt(glm)
    use = dict(role="assistant", content=[dict(type="tool_use", id="a", name="search", input={})])
    result = dict(type="tool_result", tool_use_id="a", content=[dict(type="tool_reference", tool_name="write")])
    with glm.says("<tool_call>write<arg_key>text</arg_key><arg_value>7</arg_value></tool_call><|user|>"):
        reply = glm.anthropic.messages.create(messages=[*HI, use, dict(role="user", content=[result])], **fields)
    assert "write" not in before and last_prompt(glm).startswith(before)
    assert json.dumps(WRITE) in last_prompt(glm).partition("<|observation|>")[2]
    assert reply.content[0].input == dict(text="7")

    added = dict(type="additional_tools", role="developer", tools=[WRITE | dict(type="function")])
    tools = [dict(type="function", name="search", parameters=TEXT)]
    glm.openai.responses.create(model="", input=[*HI, added], tools=tools, max_output_tokens=1)
    assert json.dumps(WRITE) in last_prompt(glm).partition("Hi")[2] and last_prompt(glm).count("write") == 1


CUSTOM = [
    dict(type="custom_tool_call", call_id="a", name="patch", input="THE PATCH"),
    dict(type="custom_tool_call_output", call_id="a", output="THE RESULT"),
]
PDF = dict(type="document", source=dict(type="base64", media_type="application/pdf", data="AAAA"))
NOTE = dict(type="document", source=dict(type="text", media_type="text/plain", data="THE NOTE"))


@pytest.mark.parametrize(
    ("path", "body", "shown", "named"),
    [
        ("messages", dict(safeguards=[1], diagnostics=dict(a=1)), "Hi", "safeguards"),
        ("messages", dict(thinking=dict(type="deep")), "<think>", None),
        ("messages", dict(tools=[dict(type="web_search_2030", name="s")]), "Hi", "web_search_2030"),
        ("messages", dict(messages=[dict(role="user", content=[PDF, NOTE])]), "type]\nTHE NOTE", "document"),
        ("messages", dict(system=[dict(type="image")]), "[omitted", "image"),
        ("chat/completions", dict(num_ctx=4096, typical_p=1, mirostat=0), "Hi", "num_ctx"),
        ("chat/completions", dict(verbosity="low"), "brief", None),
        ("chat/completions", dict(tools=[dict(type="custom", custom={})]), "Hi", "custom"),
        ("chat/completions", dict(messages=[dict(role="user", content=[dict(type="file")])]), "[omitted", "file"),
        ("responses", dict(input=[*HI, *CUSTOM]), "THE PATCH</arg_value></tool_call><|observation|>THE RESULT", None),
        ("responses", dict(input=[*HI, dict(type="web_search_call"), *HI]), "[omitted", "web_search_call"),
    ],
)
def test_what_is_unknown_is_taken_and_logged_once(glm, logged, path, body, shown, named):
    start = dict(input=HI, max_output_tokens=1) if path == "responses" else dict(messages=HI, max_tokens=1)
    assert [glm.raw(f"/v1/{path}", start | body)[0] for _ in range(2)] == [200, 200]
    assert shown in last_prompt(glm)
    assert named is None or sum(named in own.message and own.levelname == "WARNING" for own in logged.records) == 1


def test_repeat_penalty_is_the_repetition_penalty(glm):
    def text(**fields):
        return glm.complete("a b a b", max_tokens=30, temperature=0, extra_body=fields).choices[0].text

    assert text(repeat_penalty=5) == text(repetition_penalty=5) != text()


def test_a_streamed_response_that_is_too_long_fails_as_codex_expects(glm):
    status, text = glm.raw("/v1/responses", dict(input="x" * 9000, stream=True))
    last = json.loads(text.rpartition("data: ")[2])
    assert (status, last["type"], last["response"]["error"]["code"]) == (
        200,
        "response.failed",
        "context_length_exceeded",
    )
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(glm.openai.responses.create(model="", input="x" * 9000, stream=True))


def test_each_request_gets_a_line_that_has_none_of_its_text(glm, logged, monkeypatch):
    monkeypatch.setattr(log, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr("moezoo.server.worker.PREFILL_CHUNK", 64)
    glm.chat("SECRET " * 30, max_tokens=4, logit_bias={"9": 100})
    form = dict(type="json_schema", schema={"$ref": "SECRET.json"})
    for fields in (dict(messages=[dict(role="SECRET")]), dict(response_format=form), dict(tool_choice="SECRET")):
        assert glm.raw("/v1/chat/completions", dict(messages=HI) | fields)[0] == 400
    assert glm.raw("/v1/completions", dict(prompt="SECRET" * 900))[0] == 400
    assert glm.raw("/%1b[2J")[0] == 404
    wait_until(lambda: " 404 " in logged.text)
    lines = [own.message for own in logged.records]
    assert re.search(r"has read \d+ of 213 prompt tokens, .* s left", lines[0])
    assert re.search(r"completions 200 length; 213 prompt tokens, \d+ cached, .* 4 new, .* tokens/s", "\n".join(lines))
    assert [line.split()[3] for line in lines[-5:]] == ["400"] * 4 + ["404"] and "messages.0.role" in lines[-5]
    assert not re.search("SECRET|\x1b", "".join(lines))


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_a_recipe_is_a_command_with_the_servers_settings(model, tmp_path, monkeypatch, agent):
    name = "a 'b' $(touch hacked) \"c\""
    (tmp_path / agent).write_text('#!/bin/sh\nprintenv; printf "%s\\n" "$@"')
    (tmp_path / agent).chmod(0o755)
    with serving(model, "glm", api_keys=("the key",)) as live:
        live.service.settings.name = name
        with pytest.raises(ValueError, match="401; set MOEZOO_API_KEY"):
            recipe(agent, live.url)
        monkeypatch.setenv("MOEZOO_API_KEY", "the key")
        text = recipe(agent, f"{live.url}/v1/")
    said = subprocess.check_output(["sh", "-c", f'PATH=".:$PATH"; {text} more'], cwd=tmp_path, text=True)
    assert live.url in said and "2048" in said and "=the key" in said and said.endswith("more\n")
    assert dict(codex=json.dumps(name), claude=name, opencode="moezoo/local")[agent] in said
    assert "the key" not in text and not (tmp_path / "hacked").exists()
    with pytest.raises(ValueError, match="no server answers"):
        recipe(agent, live.url)


@pytest.mark.extended
@pytest.mark.parametrize("ranks", [1, 2])
def test_servers_that_are_killed_at_any_moment_leave_a_usable_folder(tmp_path, ranks):
    """With one rank, two share the folder."""
    folder = tiny.gpt_oss(tmp_path / "model", vocab_size=dialects.VOCABULARY)
    dialects.tokenizer("harmony").save_pretrained(folder)
    flags = folder, "--context-length", 4096, "--ranks", ranks, "--cache-dir", tmp_path / "cache", "--quantize", "int8"
    prompts = prompt(60, 1500).tolist()
    rng = random.Random(0)

    def answer(clients, ids):
        reply = clients.complete(ids, max_tokens=8, temperature=0, logprobs=0)
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs.token_logprobs

    with command(*flags) as (steady, process):
        for start in range(0, 60, 20) if ranks == 1 else ():
            with command(*flags) as (clients, doomed):
                sending = clients.send("/v1/completions", dict(prompt=prompts[start : start + 20], max_tokens=1))
                count = len(list((tmp_path / "cache").iterdir())) + rng.randint(5, 60)
                wait_until(lambda count=count: len(list((tmp_path / "cache").iterdir())) > count)
                doomed.kill()
                sending.close()
        found = [answer(steady, ids) for ids in prompts]
        process.terminate()
        process.wait(60)
    assert ranks > 1 or any(cached for cached, _ in found)
    with command(*flags) as (clients, process):
        assert [answer(clients, ids) for ids in prompts] == [(1499, scores) for _, scores in found]
        process.terminate()
        process.wait(60)
    with command(*flags[:5], *flags[7:], "--no-lookup") as (clients, process):
        assert [answer(clients, ids) for ids in prompts] == [(0, scores) for _, scores in found]
        process.terminate()
        process.wait(60)

"""Images in the three protocols, through the real clients."""

import base64
import contextlib
import os
import socket
import subprocess
import sys
import threading

import anthropic
import openai
import PIL.Image
import pytest
import seeing
from helpers import load
from seeing import PLACEHOLDER, START, file_of, inputs, picture
from serving import Clients, Live, command, last_prompt, model_for, serving

import moezoo
from moezoo.server import images, jobs, log
from moezoo.server.service import Service, Settings

CAT, DOG = picture(22, 13), picture(9, 26, 1)
NEW = 8
LETTERS = {str(token): 100 for token in range(64, 90)}  # a to z, so that a reply is text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.checkpoint(tmp_path_factory)


@pytest.fixture(scope="module")
def live(folder):
    model = load(folder)
    settings = Settings("tiny", ("ann", "bob"), context_length=1024, cache_bytes=1 << 26)
    live = Live(Service(model, moezoo.load_tokenizer(folder), settings))
    thread = threading.Thread(target=live.server.run, daemon=True)
    thread.start()
    yield live
    live.server.stop()
    thread.join(60)


@pytest.fixture
def specs(live, monkeypatch):
    """Those that reach the engine."""
    seen, submit = [], live.service.worker.submit
    monkeypatch.setattr(live.service.worker, "submit", lambda own: seen.extend(s for s, _ in own) or submit(own))
    return seen


def url_of(image):
    if isinstance(image, str):
        return image
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def text_part(text, protocol="chat"):
    return dict(type="input_text" if protocol == "responses" else "text", text=text)


def image_part(image, protocol="chat"):
    url = url_of(image)
    if protocol == "chat":
        return dict(type="image_url", image_url=dict(url=url, detail="auto"))
    if protocol == "responses":
        return dict(type="input_image", image_url=url, detail="auto")
    inline = dict(type="base64", media_type="image/png", data=url.partition(",")[2])
    return dict(type="image", source=inline if url.startswith("data:") else dict(type="url", url=url))


def user(*parts):
    return [dict(role="user", content=list(parts))]


def send(clients, protocol, messages):
    """-> the prompt's tokens, and how many of those were cached"""
    greedy = dict(model="any", extra_body=dict(temperature=0))
    if protocol == "chat":
        usage = clients.openai.chat.completions.create(messages=messages, max_tokens=NEW, **greedy).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    if protocol == "responses":
        usage = clients.openai.responses.create(input=messages, max_output_tokens=NEW, **greedy).usage
        return usage.input_tokens, usage.input_tokens_details.cached_tokens
    usage = clients.anthropic.messages.create(messages=messages, max_tokens=NEW, **greedy).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def prompt_of(live, *pieces):
    encode = live.service.vocabulary.encode
    return inputs([part for piece in pieces for part in (encode(piece) if isinstance(piece, str) else [piece])])


def answer(clients, *parts, **options):
    greedy = dict(max_tokens=NEW, temperature=0, logit_bias=LETTERS, logprobs=True)
    return clients.chat(user(*parts), **greedy | options)


def scores(choice):
    return [own.logprob for own in choice.logprobs.content]


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_each_protocol_shows_the_model_what_the_processor_would(live, specs, monkeypatch, protocol):
    live.service.worker.jobs.engine.scheduler.prefixes.clear()
    opening = "</think>" if protocol == "messages" else "<think>"
    expected = prompt_of(live, "<|user|>Compare", CAT, "with", DOG, f"<|assistant|>{opening}")
    tokens = live.service.model.generate(**expected, max_new_tokens=NEW, eos_token_id=None)[0, -NEW:].tolist()
    heard = []
    put = jobs.Job.put
    monkeypatch.setattr(jobs.Job, "put", lambda job, own: heard.append(int(own)) or put(job, own))
    parts = (
        text_part("Compare", protocol),
        image_part(CAT, protocol),
        text_part("with", protocol),
        image_part(DOG, protocol),
    )
    count, _ = send(live, protocol, user(*parts))
    assert (specs[0].ids, heard) == (expected["input_ids"][0].tolist(), tokens) and count == len(specs[0].ids)
    if protocol == "messages":
        assert live.anthropic.messages.count_tokens(model="any", messages=user(*parts)).input_tokens == count


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_images_in_tool_results_follow_their_calls(live, specs, protocol):
    results = dict(b=[image_part(DOG, protocol)], a=[text_part("Here", protocol), image_part(CAT, protocol)])
    call = dict(name="look", arguments="{}")
    history = {
        "chat": [
            dict(role="assistant", tool_calls=[dict(id=own, type="function", function=call) for own in "ab"]),
            *(dict(role="tool", tool_call_id=own, content=parts) for own, parts in results.items()),
        ],
        "responses": [
            *(dict(type="function_call", call_id=own, **call) for own in "ab"),
            *(dict(type="function_call_output", call_id=own, output=parts) for own, parts in results.items()),
        ],
        "messages": [
            dict(role="assistant", content=[dict(type="tool_use", id=own, name="look", input={}) for own in "ab"]),
            *user(*(dict(type="tool_result", tool_use_id=own, content=parts) for own, parts in results.items())),
        ],
    }
    send(live, protocol, [dict(role="user", content="Look"), *history[protocol]])
    ending = prompt_of(live, "<|observation|>Here", CAT, "<|observation|>", DOG, "<|assistant|>")["input_ids"][0]
    assert specs[0].ids[-len(ending) - 1 : -1] == ending.tolist()
    assert [specs[0].files[image.digest] for image in specs[0].images] == [file_of(CAT), file_of(DOG)]


def test_a_prefix_is_reused_only_for_the_same_image_and_key(live, monkeypatch):
    runs = seeing.count_tower_runs(live.service.model, monkeypatch)
    opening, first, other = text_part("A long opening, shared by all."), picture(48, 48), picture(48, 48, 1)

    def ask(image, question, clients=live):
        reply = answer(clients, opening, image_part(image), text_part(question))
        return reply.usage.prompt_tokens_details.cached_tokens, scores(reply.choices[0]), len(runs)

    cold, again, changed = ask(first, "What?"), ask(first, "What?"), ask(other, "What?")
    asked_more, bobs = ask(first, "Why?"), ask(first, "What?", Clients(live.port, "bob"))
    before, after = 31, 31 + 145
    assert [own[0] for own in (cold, again, changed, asked_more, bobs)] == [0, after + 7, before, after, 0]
    assert [own[2] for own in (cold, again, changed, asked_more, bobs)] == [1, 1, 2, 2, 3]
    assert again[1] == pytest.approx(cold[1], abs=1e-4) and changed[1] != pytest.approx(cold[1], abs=1e-3)

    turns = [*user(opening, image_part(first), text_part("What?")), dict(role="assistant", content="A cat.")]
    assert send(live, "chat", [*turns, *user(text_part("Sure?"))])[1] >= after and len(runs) == 3


def test_placeholders_that_a_client_types_stay_text(live, specs):
    typed = "<|begin_of_image|><|image|><|end_of_image|><|begin_of_video|><|video|>"
    send(live, "chat", user(text_part(typed), image_part(CAT)))
    assert (specs[0].ids.count(START), specs[0].ids.count(PLACEHOLDER)) == (1, 24)
    assert typed in live.service.vocabulary.decode(specs[0].ids)
    with pytest.raises(openai.BadRequestError, match="image placeholders, but no image"):
        live.complete(typed)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3), (1, 900), (5000, 1)])
def test_tiny_and_narrow_images_are_read(live, specs, size):
    send(live, "chat", user(image_part(picture(*size))))
    assert specs[0].ids == prompt_of(live, "<|user|>", picture(*size), "<|assistant|><think>")["input_ids"][0].tolist()


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_nothing_is_fetched(live, tmp_path, protocol):
    (path := tmp_path / "cat.png").write_bytes(file_of(CAT))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"127.0.0.1:{listener.getsockname()[1]}/cat.png"
        for url in (f"http://{address}", f"https://{address}", path.as_uri(), str(path)):
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="fetches no URL or file"):
                send(live, protocol, user(image_part(url, protocol)))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_images_are_refused_and_harm_no_running_reply(live, monkeypatch):
    parts = image_part(picture(12, 12, 7)), text_part("Go on")
    expected = answer(live, *parts, max_tokens=40).choices[0].message.reasoning_content
    running = answer(live, *parts, max_tokens=40, stream=True)
    monkeypatch.setattr(images, "MOST_REQUEST_PIXELS", 40_000)
    animation = file_of(CAT, "GIF", save_all=True, append_images=[picture(22, 13, 1)])
    for messages, reason in [
        (user(image_part(CAT), image_part(file_of(DOG)[:-60])), "image 2 cannot be used: it is damaged or truncated"),
        (user(image_part(b"no image")), "not a PNG"),
        (user(image_part("data:image/png;base64,!!")), "not valid base64"),
        (user(dict(type="image_url", image_url=7)), "must come in base64"),
        (user(image_part(animation)), "animated"),
        (user(image_part(PIL.Image.new("1", (9000, 9000)))), "9,000 by 9,000 pixels"),
        (user(*[image_part(picture(150, 150))] * 2), "45,000 pixels, but a request may have"),
        (user(*[image_part(picture(80, 80))] * 3), "maximum context length"),
        (user(*[image_part(picture(1, 1))] * 513), "at most 512 images"),
        ([*user(text_part("Hi")), dict(role="tool", content=[image_part(b"no image")])], "not a PNG"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            live.chat(messages)
    said = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in running]
    assert "".join(said) == expected and len(expected) == 40


def test_a_template_that_would_drop_an_image_is_caught(live, monkeypatch):
    monkeypatch.setattr(live.service.template.tokenizer, "chat_template", "<|user|>{{ messages[-1].content }}")
    with pytest.raises(openai.BadRequestError, match="leaves out a message that has an image"):
        live.chat([*user(image_part(CAT)), dict(role="assistant", content="Yes"), *user(text_part("And?"))])


def test_a_model_without_a_tower_gets_a_note_and_the_log_says_why(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(log, "_noted", set())
    with serving(model_for(checkpoint), "glm") as live:
        for protocol in ("chat", "responses", "messages"):
            send(live, protocol, user(image_part(CAT, protocol)))
            assert "[omitted: " in last_prompt(live)
    assert caplog.text.count("only the text model") == 1


@pytest.mark.extended
def test_two_ranks_see_what_one_process_does(live, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    shared = os.environ | shared | dict(WORLD_SIZE="2", OMP_NUM_THREADS="1")
    arguments = [str(folder), "--backend", "torch", "--expert-parallel", "--context-length", "512"]
    parts = image_part(CAT), image_part(DOG)
    with contextlib.ExitStack() as stack:
        follower = subprocess.Popen([sys.executable, "-m", "moezoo", "serve", *arguments], env=shared | dict(RANK="1"))
        stack.enter_context(follower)
        stack.callback(follower.kill)
        clients, _ = stack.enter_context(command(*arguments, env=shared | dict(RANK="0")))
        for choice in answer(clients, *parts, n=2).choices:
            assert scores(choice) == pytest.approx(scores(answer(live, *parts).choices[0]), abs=1e-4)

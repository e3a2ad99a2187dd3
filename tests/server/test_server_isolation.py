"""What one client of a server can learn of another, and what it can do to it."""

import json
import os

import dialects
import openai
import pytest
from helpers import load, prompt
from serving import Clients, command, model_for, serving

import moezoo
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("dialect", ["glm", "harmony"])
def test_a_right_guess_at_anothers_message_looks_like_a_wrong_one(checkpoint, dialect):
    def ask(text):
        messages = [dict(role="system", content="Be brief. " * 4), dict(role="user", content=f"my code is {text}")]
        return live.chat(messages, max_tokens=1)

    with serving(model_for(checkpoint), dialect) as live:
        ask("4821" + " and so on" * 3)
        wrong, right = cached(ask("77")), cached(ask("48"))
    assert wrong == right > 40  # the system prompt is still shared


def test_each_key_has_its_own_prefixes_and_a_checkpoints_top_k_may_be_off(own_checkpoint):
    folder = own_checkpoint("granitemoe", vocab_size=dialects.VOCABULARY)
    (folder / "generation_config.json").write_text(json.dumps(dict(do_sample=True, top_k=-1)))
    ids = prompt(length=300)[0].tolist()
    with command(folder, "--api-key", "ann", "--api-key", "bob", "--context-length", 512) as (server, _):
        replies = [Clients(server.port, key).complete(ids, max_tokens=2) for key in ("ann", "bob", "ann", "bob")]
        assert server.raw("/v1/models", authorization="Bearer eve")[0] == 401
    assert list(map(cached, replies)) == [0, 0, 299, 299]


def test_a_checkpoints_impossible_sampling_is_refused_before_any_request(checkpoint):
    model = model_for(checkpoint)
    model.generation_config.update(do_sample=True, top_p=1.5)
    with pytest.raises(moezoo.CheckpointError, match="top_p"), serving(model, "glm"):
        pass


def test_a_file_cut_short_under_the_model_is_named_by_every_way_of_generating(checkpoint, tmp_path):
    convert(checkpoint("glm4_moe", vocab_size=dialects.VOCABULARY), tmp_path / "packed", Storage("int8"))
    model = load(tmp_path / "packed")
    with serving(model, "glm") as live:
        running = live.complete([9], max_tokens=2000, logit_bias={"9": 100}, stream=True)
        next(running)
        shard = max((tmp_path / "packed").glob("*layer*.safetensors"))
        os.truncate(shard, shard.stat().st_size - 1)
        with pytest.raises(openai.InternalServerError, match=shard.name):
            live.chat(max_tokens=1)
        with pytest.raises(openai.APIError, match=shard.name):
            list(running)
    for use in (lambda: model.generate(prompt()), lambda: moezoo.Engine(model).add([9]), lambda: model(prompt())):
        with pytest.raises(moezoo.CheckpointError, match=shard.name):
            use()

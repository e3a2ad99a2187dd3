"""A replayed decode step skips the call of the model. It must give what that call would, and notice every change."""

import pytest
import torch
from helpers import FAMILIES, load, prompt, stock
from stepping import CHANGES, SMALL, at_every_line, calls_in_a_step

import moezoo
from moezoo.engine.replay.decode import DecodeReplay

FREELY = dict(eos_token_id=None, pad_token_id=0)


@pytest.fixture
def replayed_steps(monkeypatch):
    seen = []
    forward = DecodeReplay.forward

    def counted(replay, requests):
        outputs = forward(replay, requests)
        seen.extend(outputs or ())
        return outputs

    monkeypatch.setattr(DecodeReplay, "forward", counted)
    return seen


class After:
    """A streamer that acts once, when it gets the given token."""

    def __init__(self, count, action):
        self.count = count
        self.action = action

    def put(self, tokens):
        self.count -= 1
        if self.count == -1:
            self.action()

    def end(self):
        pass


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_give_transformers_tokens_while_caches_grow_and_slide(
    checkpoint, family, replayed_steps, monkeypatch
):
    out = load(checkpoint(family)).generate(prompt(1, 3), max_new_tokens=90, return_dict_in_generate=True, **FREELY)
    logits = stock(checkpoint(family))(out.sequences[:, :-1]).logits[0, 2:]
    assert (logits.amax(-1) - logits.gather(1, out.sequences[0, 3:, None])[:, 0]).max() < 1e-4
    assert torch.equal(out.cache.token_ids, out.sequences[:, :-1]) and len(replayed_steps) > 75


@pytest.mark.parametrize("vocabulary", [256, 5000])
@pytest.mark.parametrize("options", [{}, dict(do_sample=True, top_p=0.9), dict(repetition_penalty=1.3)], ids=str)
def test_sampling_and_stopping_are_those_of_a_plain_step(checkpoint, vocabulary, options, replayed_steps, monkeypatch):
    model = load(checkpoint("granitemoe", vocab_size=vocabulary))

    def generate(**stops):
        torch.manual_seed(1)
        return model.generate(prompt(1, 3), max_new_tokens=20, **options, **FREELY | stops)[0].tolist()

    whole = generate()
    assert len(replayed_steps) > 15
    assert generate(eos_token_id=whole[15]) == whole[: whole.index(whole[15], 3) + 1]
    assert generate(stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] == 14])]) == whole[:14]
    monkeypatch.setattr(DecodeReplay, "of", lambda *_: None)
    assert generate() == whole


def hook_the_model(model, cache):
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", -out.logits))


def move_a_tensor(model, cache):
    weight = model.model.norm.weight
    weight.share_memory_()  # it moves, and every object stays
    weight.neg_()


EDITS = {name: lambda model, _, change=change: change(model.model.layers[1]) for name, change in CHANGES.items()}
EDITS |= dict(model=hook_the_model, moved=move_a_tensor, rewound=lambda _, cache: cache.rewind(0))


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_between_replayed_steps_takes_effect_at_once(checkpoint, edit, replayed_steps):
    def generate(backend, edit):
        model = load(checkpoint("falcon_h1"), backend)
        cache = model.new_cache()
        streamer = After(8, lambda: edit(model, cache))
        return model.generate(prompt(1, 3), max_new_tokens=24, cache=cache, streamer=streamer, **FREELY).tolist()

    expected = generate("torch", EDITS[edit])
    assert generate("native", EDITS[edit]) == expected and len(replayed_steps) >= 4
    assert (expected == generate("native", lambda *_: None)) == (edit == "rewound")


def test_a_replayed_step_makes_few_calls(checkpoint):
    model = load(checkpoint("glm5_next"), quantize="int8")
    engine = moezoo.Engine(model)
    engine.add(prompt(1, 20), eos_token_id=[])
    for _ in range(5):
        engine.step()
    assert calls_in_a_step(engine.step) < 70


def test_an_engine_goes_on_after_an_interrupt_at_any_line_of_a_replayed_step(checkpoint, replayed_steps):
    model = load(checkpoint("falcon_h1", **SMALL["falcon_h1"]))

    def start():
        engine = moezoo.Engine(model)
        requests = [engine.add(prompt(1, length), max_new_tokens=5, eos_token_id=[]) for length in (3, 7)]
        engine.step()
        engine.step()

        def finish():
            while engine.busy:
                engine.step()
            return [request.tokens for request in requests]

        return engine, finish

    for _ in range(3):
        expected = start()[1]()

    def prepare():
        engine, finish = start()

        def check():
            assert finish() == expected

        return engine.step, check

    at_every_line(prepare, 2, lines=60)
    assert len(replayed_steps) > 100

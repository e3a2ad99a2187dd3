"""Prefix reuse and the scheduler: whatever is kept, evicted or suspended, a request gets the tokens of a cold run."""

import random

import pytest
import torch
from driving import Driver, Heard, assert_as_cold
from generating import with_draft
from helpers import FAMILIES, load, prompt
from stepping import calls_in_a_step

import moezoo
from moezoo.engine import scheduler as scheduling
from moezoo.engine import sequence
from moezoo.engine.entry import NEAR, SNAPSHOTS
from moezoo.engine.lookup import LOOKUP_DRAFTS, Lookup
from moezoo.engine.sizes import Sizes

DRAFTING = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]


@pytest.mark.parametrize(("family", "mtp"), [(name, False) for name in FAMILIES] + [(name, True) for name in DRAFTING])
def test_edited_branched_cancelled_and_evicted_conversations(checkpoint, monkeypatch, family, mtp):
    monkeypatch.setattr(sequence, "SNAPSHOT_INTERVAL", 24)
    model = load(checkpoint(family, mtp=True), mtp=True) if mtp else load(checkpoint(family))
    rng = random.Random(family)
    budget = 3 * Sizes(model, mtp).of(130)
    driver = Driver(model, budget)
    jobs = driver.jobs

    def words(most):
        return [rng.randrange(8, 240) for _ in range(rng.randint(1, most))]

    driver.ask(words(10) + list(range(8, 40)), 4)
    while len(driver.heard) < 30:
        earlier = rng.choice(driver.heard[-4:] if rng.random() < 0.8 else driver.heard)
        whole = (earlier.ids + earlier.tokens)[:150]
        edited = whole[: rng.randint(1, len(whole))] + words(40)
        ids = rng.choice([earlier.ids, whole, whole + words(30), earlier.ids[:-1] + words(30), edited])
        driver.ask(
            ids,
            rng.randint(1, 9),
            branch_points=[len(ids) - 1, 20],
            boundaries=list(range(0, len(ids), 3)),
            lookup=True,
        )
        for _ in range(rng.randint(0, 7)):
            jobs.take_step(rng.choice([7, 30, 200]))
            assert jobs.engine.scheduler.prefixes.nbytes <= budget
        if jobs.by_number and rng.random() < 0.2:
            jobs.cancel(rng.choice(list(jobs.by_number)))
    driver.finish()
    for heard in driver.heard:
        assert_as_cold(model, heard)
    assert sum(bool(heard.cached) for heard in driver.heard) > 12
    assert not jobs.engine.scheduler.prefixes.running
    assert all(
        len(entry.snapshots) <= jobs.engine.scheduler.prefixes.most_snapshots
        for entry in jobs.engine.scheduler.prefixes.finished
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_turn_after_4000_tokens_reads_only_what_is_new(checkpoint, family):
    """The template has rewritten the first reply, and the three tokens that opened it."""
    driver = Driver(load(checkpoint(family)))
    ids = prompt(length=4003)[0].tolist()
    driver.ask(ids, 40, branch_points=[4000])
    driver.finish()
    second = driver.ask([*ids[:4000], *[7] * 50], 1)
    read = 0
    while driver.jobs.by_number:
        driver.jobs.take_step(2048)
        read += driver.jobs.engine.scheduler.prompt_tokens
    assert 4000 - NEAR <= second.cached <= 4000
    assert 49 <= read <= 50 + NEAR


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe_lite", "qwen3_5_moe"])
@pytest.mark.every_family
def test_another_conversation_reuses_all_but_512_of_what_it_shares(checkpoint, family):
    """No snapshot cuts a pass. A third conversation then goes on from where the first two parted."""
    model = load(checkpoint(family))
    driver = Driver(model)
    ids = prompt(length=6000)[0].tolist()
    driver.ask(ids, 1)
    passes = []
    with model.register_forward_pre_hook(lambda _, __, own: passes.append(own["input_ids"].shape[1]), with_kwargs=True):
        driver.finish()
    assert passes == [2048, 2048, 1903, 1]
    driver.ask(ids, 1)  # the hook has emptied the cache
    driver.finish()
    for shared in (5900, 5119, 3072, 1000):
        second = driver.ask([*ids[:shared], 7, *ids[:40]], 3)
        driver.finish()
        assert shared - 512 <= second.cached <= shared
    third = driver.ask([*ids[:1000], 6, *ids[:40]], 3)
    driver.finish()
    assert third.cached >= 895
    assert_as_cold(model, second)
    assert_as_cold(model, third)


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_a_reply_that_comes_back_changed_is_reused_up_to_near_the_change(checkpoint, family):
    model = load(checkpoint(family))
    driver = Driver(model)
    first = driver.ask(prompt(length=20)[0].tolist(), 450, lookup=True)
    driver.finish()
    second = driver.ask([*first.ids, *first.tokens[:400], 7, 7], 2)
    driver.finish()
    assert second.cached >= 256
    assert_as_cold(model, second)


def test_snapshots_beyond_the_reserved_ones_take_only_spare_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(sequence, "SNAPSHOT_INTERVAL", 24)
    model = load(checkpoint("falcon_h1"))
    sizes = Sizes(model)
    driver = Driver(model, sizes.of(601) + 3 * sizes.snapshot)
    prefixes = driver.jobs.engine.scheduler.prefixes
    prefixes.most_snapshots = 64
    driver.ask(prompt(length=600)[0].tolist(), 1, branch_points=[100])
    for _ in range(6):
        driver.jobs.take_step(100)
    (entry,) = prefixes.running
    assert len(entry.snapshots) == SNAPSHOTS + 3 and {99, 599} <= entry.snapshots.keys()


def test_the_draft_layers_context_is_kept(checkpoint):
    model = load(checkpoint("glm4_moe", mtp=True), mtp=True)
    ids = prompt(length=90)[0].tolist()
    keys = []
    for turns in ([ids], [[*ids[:60], 7], ids]):
        driver = Driver(model)
        for turn in turns:
            heard = driver.ask(turn, 1, boundaries=[60])
            driver.finish(chunk=25)
        cache = [*driver.jobs.engine.scheduler.prefixes.finished][-1].caches[1]
        assert cache.length == 90
        keys.append(next(cache.states()).rows[0].read(0, 90))
    assert heard.cached == 59
    torch.testing.assert_close(*keys, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["granitemoe", "falcon_h1"])
def test_a_shared_start_is_read_once_and_survives_a_cancellation(checkpoint, family):
    driver = Driver(load(checkpoint(family)))
    ids = prompt(length=200)[0].tolist()
    driver.ask(ids, 3)
    driver.jobs.take_step(80)
    driver.jobs.cancel(0)
    again = [driver.ask(ids, 3) for _ in range(3)]
    driver.finish(chunk=60)
    assert [heard.cached for heard in again] == [80, 199, 199]


def test_another_short_question_leaves_a_long_reply_in_place(checkpoint):
    driver = Driver(load(checkpoint("granitemoe")))
    system = prompt(length=20)[0].tolist()
    first = driver.ask([*system, 7], 40)
    driver.finish()
    driver.ask([*system, 8], 1)
    driver.finish()
    second = driver.ask([*first.ids, *first.tokens, 9], 1)
    driver.finish()
    assert second.cached == 60


def test_the_least_recently_used_is_evicted(checkpoint):
    model = load(checkpoint("granitemoe"))
    driver = Driver(model, 4 * Sizes(model).of(100))
    prompts = prompt(8, 100).tolist()
    for ids in [own for other in prompts[1:] for own in (prompts[0], other)]:
        driver.ask(ids, 1)
        driver.finish()
    kept = driver.ask(prompts[0], 1)
    lost = driver.ask(prompts[1], 1)
    driver.finish()
    assert (kept.cached, lost.cached) == (99, 0)


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_replies_that_outgrow_the_memory_take_turns(checkpoint, monkeypatch, family):
    monkeypatch.setattr(scheduling, "RESERVED_TOKENS", 64)
    model = load(checkpoint(family))
    budget = 2 * Sizes(model).of(150)
    driver = Driver(model, budget)
    for ids in prompt(3, 20).tolist():
        driver.ask(ids, 200)
    counts = []
    while driver.jobs.by_number:
        driver.jobs.take_step(64)
        counts.append(len(driver.jobs.running))
        running = driver.jobs.engine.scheduler.prefixes.running
        assert sum(entry.caches[0].nbytes for entry in running) + driver.jobs.engine.scheduler.prefixes.nbytes <= budget
    assert counts[0] == 2
    assert counts[150] == 1
    for heard in driver.heard:
        assert len(heard.tokens) == 200
        assert_as_cold(model, heard)


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt(checkpoint):
    driver = Driver(load(checkpoint("granitemoe")))
    talking = driver.ask([9], 50)
    driver.jobs.take_step(32)
    long = driver.ask(prompt(length=400)[0].tolist(), 1)
    short = driver.ask(prompt(length=30, seed=1)[0].tolist(), 1)
    for _ in range(4):
        driver.jobs.take_step(32)
    assert [len(heard.tokens) for heard in (talking, long, short)] == [5, 0, 1]


def test_a_failed_pass_ends_its_requests_and_the_next_ones_run(checkpoint):
    model = load(checkpoint("granitemoe"))
    driver = Driver(model)
    error = MemoryError("none left")

    def fail(*_):
        raise error

    doomed = [driver.ask(ids, 5) for ids in prompt(2).tolist()]
    with model.lm_head.register_forward_hook(fail):
        driver.finish()
    assert [heard.ends for heard in doomed] == [[error]] * 2
    later = driver.ask(doomed[0].ids, 5)
    driver.finish()
    assert_as_cold(model, later)


@pytest.mark.parametrize(
    ("family", "mtp"), [("granitemoe", False), ("gpt_oss", False), ("falcon_h1", False), ("glm4_moe_lite", True)]
)
@pytest.mark.parametrize("length", [9, 60])
def test_the_same_prompt_again_gets_the_same_bits(checkpoint, family, mtp, length):
    """With the default rounding, and also when a later turn has gone on from it."""
    folder = checkpoint(family, mtp=True) if mtp else checkpoint(family)
    driver = Driver(moezoo.from_pretrained(folder, quantize="int8", mtp=mtp))
    ids = prompt(length=length)[0].tolist()
    first = driver.ask(ids, 12)
    driver.finish()
    second = driver.ask(ids, 12)
    driver.finish()
    driver.ask(ids + second.tokens + ids, 2)
    driver.finish()
    third = driver.ask(ids, 12)
    driver.finish()
    assert first.logprobs == second.logprobs == third.logprobs
    assert second.cached == third.cached == length - 1


@pytest.mark.parametrize("chunk", [2048, 140], ids=["whole", "given up"])
def test_a_sequence_that_made_a_nan_is_never_reused(checkpoint, chunk):
    """In a pass, a NaN also reaches the tokens before it."""
    model = load(checkpoint("glm4_moe"))
    model.model.embed_tokens.weight[6] = torch.nan
    driver = Driver(model)
    ids = prompt(length=200)[0].tolist()
    spoiled = driver.ask([*ids[:128], 6, *ids[128:]], 3)
    driver.jobs.take_step(chunk)
    for number in list(driver.jobs.by_number):
        driver.jobs.cancel(number)
    later = driver.ask(ids, 3)
    driver.finish()
    assert_as_cold(model, later)
    assert "nan" in str(spoiled.ends[0]) and not spoiled.tokens and later.cached == 0


@pytest.mark.parametrize("family", ["granitemoe", "falcon_h1"])
@pytest.mark.parametrize("is_running", [False, True])
def test_reuse_tells_nothing_of_a_partly_right_guess(checkpoint, family, is_running):
    """At a prompt or at its reply, by another client with the same key."""
    driver = Driver(load(checkpoint(family)))
    ids = prompt(length=170)[0].tolist()
    secret = driver.ask(ids, 900 if is_running else 20, branch_points=[40])
    while len(secret.tokens) < 20:
        driver.jobs.take_step(2048)
    whole = ids + secret.tokens
    lengths = [39, 41, 42, 127, 129, 130, 168, 169, 175, 176]
    found = []
    for right in lengths:
        guess = driver.ask([*whole[:right], 7, 7], 1)
        while not guess.ends:
            driver.jobs.take_step(2048)
        found.append(guess.cached)
    if family == "granitemoe":
        assert found == [0, 40, 40, 40, 128, 128, 128, 128, 170, 170]
    else:  # from the snapshots before those. The guess of 168 tokens leaves one where it parts from the running prompt
        assert found == [0, 39, 39, 39, 39, 39, 39, 127 if is_running else 39, 169, 169]


def test_each_failure_at_admission_or_in_a_step_goes_to_its_own_request(checkpoint, monkeypatch):
    model = load(checkpoint("granitemoe"))
    driver = Driver(model)
    start, put = sequence.SequenceRequest.start, Heard.put

    def fail(ids):
        raise ValueError(ids[0])

    def failing_start(request, prefixes):
        return fail([11]) if request.ids.tolist() == [[11]] else start(request, prefixes)

    monkeypatch.setattr(sequence.SequenceRequest, "start", failing_start)
    monkeypatch.setattr(Heard, "put", lambda own, *a: fail(own.ids) if own.ids[0] in (12, 13) else put(own, *a))
    bystander = driver.ask(prompt(length=5)[0].tolist(), 9)
    driver.jobs.take_step(64)
    unsampled = driver.ask([10], 3, temperature=1.0, top_p=7.0)
    others = [driver.ask([token], 3) for token in (11, 12, 13)]
    driver.finish()
    assert_as_cold(model, bystander)
    assert "top_p" in str(*unsampled.ends) and [str(*heard.ends) for heard in others] == ["11", "12", "13"]


def test_a_request_costs_the_same_however_many_prefixes_are_kept(checkpoint):
    driver = Driver(load(checkpoint("granitemoe", num_hidden_layers=1)))
    prompts = iter(prompt(400, 24).tolist())

    def request():
        driver.ask([*range(8, 30), *next(prompts)], 1)
        driver.finish()

    costs = []
    for count in (5, 150):
        for _ in range(count):
            request()
        costs.append(calls_in_a_step(request))
    assert costs[0] == costs[1]


UNLIKE_THE_DRAFT_LAYER = dict(  # the last layer is of another kind, as in the published models
    glm5_next=dict(layer_types=("indexed_attention", "linear_attention") * 2), glm_moe_dsa=dict(shared_indexers=True)
)


@pytest.mark.parametrize(
    ("family", "mtp"),
    [("gpt_oss", False), ("falcon_h1", False), ("glm5_next", False), ("glm5_next", True), ("glm_moe_dsa", True)],
)
def test_the_budget_is_what_a_sequence_allocates(own_checkpoint, monkeypatch, family, mtp):
    """At its largest: with every snapshot, and just after its buffers have grown."""
    monkeypatch.setattr(sequence, "SNAPSHOT_INTERVAL", 24)
    folder = with_draft(own_checkpoint, family, 2, **UNLIKE_THE_DRAFT_LAYER[family]) if mtp else own_checkpoint(family)
    model = moezoo.from_pretrained(folder, mtp=mtp)
    driver = Driver(model)
    driver.jobs.engine.scheduler.prefixes.most_snapshots = SNAPSHOTS  # more take only memory that is spare
    heard = driver.ask(prompt(length=220)[0].tolist(), 120, lookup=True)
    monkeypatch.setattr(Lookup, "__call__", lambda *_: [7] * LOOKUP_DRAFTS)

    def spare():
        (job,) = driver.jobs.running
        entry = job.request.entry
        rows = [row for snapshot in entry.snapshots.values() for rows in snapshot.rows for row in rows]
        held = sum(cache.nbytes for cache in entry.caches) + sum(own.nbytes for row in rows for own in row.tensors())
        return 1 - (held + 16 * job.request.slots) / driver.sizes.of(job.request.slots)

    spares = []
    with model.register_forward_hook(lambda *_: spares.append(spare())):
        driver.finish(chunk=24)
    # The draft layer's cache holds no looked-up draft, so its buffers grow in another step than the model's.
    assert heard.ends == [None] and -0.02 < min(spares) < (0.07 if mtp else 0.02)


def test_a_reply_starts_before_more_of_a_long_prompt_is_read(checkpoint):
    driver = Driver(load(checkpoint("granitemoe")))
    driver.ask(prompt(length=400)[0].tolist(), 1)
    short = driver.ask(prompt(length=10, seed=1)[0].tolist(), 5)
    progress = []
    for _ in range(3):
        driver.jobs.take_step(32)
        progress.append((driver.jobs.engine.scheduler.prompt_tokens, len(short.tokens)))
    assert progress == [(32, 0), (0, 1), (32, 2)]

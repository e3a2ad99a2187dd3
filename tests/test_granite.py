"""The one model whose trained weights are small enough to test with. It downloads 2.7 GB."""

import json

import pytest
import torch
import transformers
from helpers import GRANITE, assert_close
from serving import command

import moezoo

pytestmark = pytest.mark.extended


def test_64_greedy_tokens_equal_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    messages = [dict(role="user", content="Describe how a lighthouse works.")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    options = dict(
        max_new_tokens=64, min_new_tokens=64, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).generate(
        **inputs, **options
    )
    ours = moezoo.from_pretrained(GRANITE, exact=True).generate(**inputs, **options)
    assert torch.equal(ours.sequences, expected.sequences) and len(ours.logits) == 64
    assert_close(ours.logits, expected.logits, 1e-3)  # these logits reach 40


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_verify_passes(quantize):
    report = moezoo.verify(GRANITE, quantize=quantize)
    print(report)
    assert report.ok


@pytest.fixture(scope="module")
def served():
    with command(GRANITE, "--cache-dtype", "float32") as (clients, _):
        yield clients


def test_a_tool_conversation_through_the_openai_client(served):
    city = dict(type="object", properties=dict(city=dict(type="string", description="The city")), required=["city"])
    function = dict(name="get_weather", description="Get the current weather in a city", parameters=city)
    fields = dict(tools=[dict(type="function", function=function)], temperature=0, max_tokens=80)
    messages = [dict(role="user", content="What is the weather in Bergen right now?")]
    first = served.chat(messages, **fields)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", dict(city="Bergen"))
    result = dict(role="tool", tool_call_id=call.id, content='{"temperature_c": 13, "sky": "rain"}')
    second = served.chat([*messages, first.choices[0].message, result], **fields)
    assert second.choices[0].finish_reason == "stop"
    assert "13" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_lm_eval_gets_the_scores_of_the_model_in_process(served, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    questions = [
        dict(question="The capital of Norway is", choices=["Oslo", "a kind of fish"], answer=0),
        dict(question="Two plus two makes", choices=["seventeen", "four"], answer=1),
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = dict(
        task="local_questions",
        dataset_path="json",
        dataset_kwargs=dict(data_files=str(tmp_path / "questions.jsonl"), cache_dir=str(tmp_path)),
        test_split="train",
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target="answer",
        metric_list=[dict(metric="acc")],
    )

    def scores(**model):
        tasks = TaskManager(include_defaults=False)
        samples = lm_eval.simple_evaluate(tasks=[task], task_manager=tasks, **model)["samples"]["local_questions"]
        return [pair for sample in samples for pair in sample["filtered_resps"]]

    remote = scores(model="local-completions", model_args=dict(model="any", base_url=f"{served.url}/v1/completions"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    local = scores(model=HFLM(moezoo.from_pretrained(GRANITE, cache_dtype="float32"), tokenizer=tokenizer))
    assert len(remote) == 4
    assert [is_greedy for _, is_greedy in remote] == [is_greedy for _, is_greedy in local]
    assert [score for score, _ in remote] == pytest.approx([score for score, _ in local], abs=1e-3)

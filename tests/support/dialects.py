"""Byte-level tokenizers with small chat templates, one for each way in which our families write a reply."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
import functools
import os
from pathlib import Path

import tokenizers
import transformers

VOCABULARY = 288  # the bytes, the control tokens, and some ids that only pad the table
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"

GLM = (
    "{% if tools %}<|system|>" + TOOLS + "{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<|observation|>{{ m.content }}"
    "{% elif m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}"
    "{% else %}<|assistant|>"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}{% endif %}</think>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}</tool_call>{% endfor %}"
    "{% endif %}{% endfor %}"
    "<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}"
)
HARMONY = (
    "<|start|>system<|message|>{{ reasoning_effort or 'medium' }}" + TOOLS + "<|end|>"
    "{% for m in messages %}"
    "{% if m.tool_calls %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}<|start|>assistant"
)
GRANITE = (
    TOOLS + "{% for m in messages %}<|role|>{{ m.role }}:{{ m.content }}<|end_of_text|>{% endfor %}<|role|>assistant:"
)
HERMES = (
    "{% if tools %}Call in <tool_call>: " + TOOLS + "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:"
)

# The template, the special tokens (the first ends a turn), and the other added tokens.
DIALECTS = {
    "glm": (
        GLM,
        "<|user|> <|observation|> <|assistant|> <|system|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "harmony": (HARMONY, "<|return|> <|call|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>", ""),
    "granite": (GRANITE, "<|end_of_text|> <|role|> <|tool_call|>", ""),
    "hermes": (HERMES, "<|im_end|> <|im_start|>", ""),  # its tags are plain text
}


def calls(call):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"


def arguments(argument):
    return "{% for key, value in f.arguments.items() %}" + argument + "{% endfor %}"


def turns(start, end, said, prompt="", result="{{ m.content }}", messages="messages", tools=TOOLS):
    """`said` is the assistant's message, and `prompt` follows the opening of its reply."""
    body = "{% if m.role == 'assistant' %}" + said + "{% elif m.role == 'tool' %}" + result
    body += "{% else %}{{ m.content }}{% endif %}"
    turn = start + "{{ m.role }}:" + body + end
    return tools + "{% for m in " + messages + " %}" + turn + "{% endfor %}" + start + "assistant:" + prompt


def section(opener, call, closer):
    return "{% if m.tool_calls %}" + opener + calls(call) + closer + "{% endif %}"


# Each of these has the habits of its publisher's templates that a dialect must allow for.
SAID = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
JSON = "{{ f.arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
SYSTEM_FIRST = (
    "messages | selectattr('role', 'eq', 'system') | list + messages | rejectattr('role', 'eq', 'system') | list"
)
TAKING_TURNS = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)
PYTHON_VALUE = "{{ value | tojson if value is iterable and value is not string else value }}"
QWEN_CALL = "<function={{ f.name }}>\n" + arguments("<parameter={{ key }}>\n" + PYTHON_VALUE + "\n</parameter>\n")
QWEN_XML = turns(
    "<|im_start|>",
    "<|im_end|>",
    SAID + calls("<tool_call>\n" + QWEN_CALL + "</function>\n</tool_call>\n"),
    "<think>{{ '</think>' if enable_thinking is false }}",
)
INVOKE = '<invoke name="{{ f.name }}">\n' + arguments('<parameter name="{{ key }}">' + BARE + "</parameter>\n")
MINIMAX = turns(
    "]~b]",
    "[e~[",
    SAID + section("{{ '\\n' * 3 }}<minimax:tool_call>\n", INVOKE + "</invoke>\n", "</minimax:tool_call>"),
    "<think>\n",
)
DSML_ARGUMENT = '<@parameter name="{{ key }}" string="{{ (value is string) | tojson }}">' + BARE + "</@parameter>\n"
DSML_CALL = '<@invoke name="{{ f.name }}">\n' + arguments(DSML_ARGUMENT) + "</@invoke>\n"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
SWITCHED = "{{ '<think>' if thinking else '</think>' }}"
DSML = turns(
    "<｜User｜>",
    DEEPSEEK_END,
    SAID + section("<@function_calls>\n", DSML_CALL, "</@function_calls>"),
    SWITCHED,
    messages=SYSTEM_FIRST,
).replace("@", "｜DSML｜")
DSML_V4 = "{{ 'Think hard.' if thinking and reasoning_effort == 'max' }}" + DSML.replace("function_calls", "tool_calls")
DEEPSEEK_MARKERS = (
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
)


def deepseek(inside):
    opener, begin, separator, end, closer = DEEPSEEK_MARKERS.split()
    said = SAID + section(opener, begin + inside.replace("@", separator) + end, closer)
    template = turns("<｜User｜>", DEEPSEEK_END, said, SWITCHED, messages=SYSTEM_FIRST, tools="")
    return template, f"{DEEPSEEK_END} <｜User｜> <｜Assistant｜>", f"<think> </think> {DEEPSEEK_MARKERS}"


KIMI_CALL = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>"
KIMI = turns(
    "<|im_user|>",
    "<|im_end|>",
    SAID + section("<|tool_calls_section_begin|>", KIMI_CALL, "<|tool_calls_section_end|>"),
    "<think>{{ '</think>' if thinking is false }}",
    "{{ m.tool_call_id }} gave {{ m.content }}",
)
GEMMA = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, own in v | dictsort %}{{ k }}:{{ write(own) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is iterable %}[{% for own in v %}{{ write(own) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v if v is none else v | tojson }}{% endif %}{% endmacro %}"
) + turns(
    "<|turn>",
    "<turn|>",
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    + calls("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>")
    + "{{ m.content }}",
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}",
    "{{ m.name }} gave {{ m.content }}",
)
NINE = "{{ c.id if c.id | length == 9 else raise_exception('an id has nine characters') }}"
LISTED_CALL = '{"name": "{{ f.name }}", "arguments": ' + JSON + ', "id": "' + NINE + "\"}{{ ', ' if not loop.last }}"
MISTRAL = TAKING_TURNS + turns(
    "[INST]",
    "</s>",
    "{{ m.content if not m.tool_calls }}" + section("[TOOL_CALLS][", LISTED_CALL, "]"),
    result="{{ m.tool_call_id }} gave {{ m.content }}",
    messages="messages if m.role != 'system' or messages[-1].role == 'user' and m is sameas messages[0]",
)
MISTRAL_ARGS = "{# [SYSTEM_PROMPT] [THINK] #}" + turns(
    "[INST]", "</s>", "{{ m.content }}" + calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]" + NINE + "[ARGS]" + JSON)
)
MISTRAL_TOKENS = "</s> [INST] [/INST] [TOOL_CALLS]"

# As above. The server's slower tests run on those alone, and tests/text/test_syntaxes.py on these too.
MORE_DIALECTS = {
    "qwen-xml": (QWEN_XML, "<|im_end|> <|im_start|>", "<think> </think> <tool_call> </tool_call>"),
    "minimax": (MINIMAX, "[e~[ ]~b]", "<think> </think> <minimax:tool_call> </minimax:tool_call>"),
    "dsml": (DSML, f"{DEEPSEEK_END} <｜User｜> <｜Assistant｜>", "<think> </think> ｜DSML｜"),
    "dsml-v4": (
        DSML_V4,
        f"{DEEPSEEK_END} <｜User｜> <｜Assistant｜> ｜DSML｜",
        "<think> </think>",
    ),  # a special token here
    "deepseek": deepseek("{{ f.name }}@" + JSON),
    "deepseek-fenced": deepseek("function@{{ f.name }}\n```json\n" + JSON + "\n```"),
    "kimi": (
        KIMI,
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "gemma": (GEMMA, '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>', ""),
    "mistral": (MISTRAL, MISTRAL_TOKENS, ""),
    "mistral-args": (MISTRAL_ARGS, f"{MISTRAL_TOKENS} [CALL_ID] [ARGS] [THINK] [/THINK]", ""),
}


def published():
    """The name and the text of each .jinja file in the folder that MOEZOO_TEST_TEMPLATES names."""
    folder = os.environ.get("MOEZOO_TEST_TEMPLATES")
    return {path.name: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else {}


def with_template(dialect, source):
    """That dialect's tokens, with another template."""
    own = tokenizer(dialect)
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=own.backend_tokenizer, eos_token=own.eos_token)
    result.chat_template = source
    return result


@functools.cache
def tokenizer(dialect):
    template, special, added = (DIALECTS | MORE_DIALECTS)[dialect]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special.split())
    core.add_tokens(added.split())
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special.split()[0])
    result.chat_template = template
    return result

"""Byte-level tokenizers with small chat templates, one for each way in which our families write a reply."""

import functools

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


@functools.cache
def tokenizer(dialect):
    template, special, added = DIALECTS[dialect]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special.split())
    core.add_tokens(added.split())
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special.split()[0])
    result.chat_template = template
    return result

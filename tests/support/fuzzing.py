"""Seeded requests for the four routes: well-formed, spoilt or hostile, with schemas of the same three kinds."""

import json
import random

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TEXTS = ["", " ", "Hi", "é🦩\x00\x7f", "<|user|>", "</think>", "<|end|><|start|>", "\ufdd0\ufdd1", '"\\/\n', "{{ 1 }}"]
NUMBERS = [-1, 0, 1, 2, 3, 7, 0.5, 1e-9, 999_983, 2**31, 2**64, 10**30, 1e300, -1e300]
ODD = [None, True, False, [], [[]], [{}], {}, dict(type="function"), dict(type=[]), *NUMBERS, *TEXTS]
ATOMS = ["a", ".", "[ab]", r"\d", r"\p{L}", "[^x]", "/", r"\\/", "^", "$", "(", ")", "\\", r"\1", "(?=a)", "\n", '"']
REPEATS = ["", "", "?", "*", "+", "{3}", "{1,99}", "{9999}", "{2147483647}"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
BOUNDS = "minimum maximum multipleOf minLength maxLength minItems maxItems minProperties maxProperties".split()  # noqa: SIM905
REFERENCES = ["#", "#/$defs/a", "#/$defs/a", "#/$defs/b", "#/$defs", "#/$defs/a/items", "#a", "#/%zz", "other.json"]


def chain(length, link):
    """Each definition refers to the next."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": dict(type="null")}}


def holding(member):
    return dict(type="object", properties=dict(a=member), required=["a"], additionalProperties=False)


def nested(depth, wrap, value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


def pattern(rng, depth=3):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(ATOMS) + rng.choice(REPEATS)
    parts = [pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(['', '|']).join(parts)}){rng.choice(REPEATS)}"


def part(rng, depth):
    def inner():
        return part(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(0, 3))]

    leaves = [
        lambda: dict(type=rng.choice(TYPES)),
        lambda: dict(type=rng.sample(TYPES, 2)),
        lambda: {rng.choice(BOUNDS): rng.choice(NUMBERS)},
        lambda: dict(pattern=pattern(rng)),
        lambda: dict(format=rng.choice(["date", "uri", "ipv6", "colour"])),
        lambda: dict(enum=rng.sample(ODD, 3)),
        lambda: dict(const=rng.choice(ODD)),
        lambda: {"$ref": rng.choice(REFERENCES)},
        lambda: {rng.choice(["$id", "$anchor", "$schema", "x-guidance", "nullable", "default"]): rng.choice(ODD)},
    ]
    branches = [
        lambda: dict(properties=dict(zip(rng.sample(TEXTS, 3), several(), strict=False)), required=TEXTS[: depth - 1]),
        lambda: holding(inner()),
        lambda: {rng.choice(["items", "additionalProperties", "not", "if"]): inner()},
        lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): several()},
        lambda: dict(patternProperties={pattern(rng, 1): inner()}),
    ]
    makers = rng.sample(leaves + 2 * branches if depth else leaves, rng.choice([1, 1, 2]))
    return {keyword: value for make in makers for keyword, value in make().items()}


def schema(rng):
    if rng.random() < 0.8:
        return holding(part(rng, 2)) | {"$defs": dict(a=part(rng, 2), b=part(rng, 1))}
    count = rng.choice([5, 30, 3000])
    hostile = [
        lambda: chain(count, holding),
        lambda: chain(count, lambda own: {rng.choice(["anyOf", "allOf", "oneOf"]): [own, own]}),
        lambda: nested(min(count, 90), holding, {}),
        lambda: dict(properties={f"p{i}": {"$ref": "#"} for i in range(count)}),
        lambda: dict(allOf=[dict(anyOf=[dict(required=[f"a{i}"]), dict(required=[f"b{i}"])]) for i in range(count)]),
        lambda: holding(dict(type="string", pattern="^" + nested(3, lambda own: f"({own}){{9999}}", "a"))),
        lambda: holding(dict(type="string", pattern=nested(count, lambda own: f"({own})*", "a"))),
        lambda: dict(anyOf=[dict(type="array", items={"$ref": "#"}, minItems=1, maxItems=i + 1) for i in range(count)]),
    ]
    return rng.choice(hostile)()


def well_formed(rng, route):
    def text():
        return "".join(rng.choices(TEXTS, k=3)) + "."

    body = dict(stream=rng.random() < 0.5, seed=rng.getrandbits(70), temperature=rng.choice([0, 1e-30, 1, 100]))
    body |= dict(top_k=rng.choice([-1, 1, 2**31]), top_p=rng.choice([0, 0.5, 1]), min_p=rng.choice([0, 1]))
    limit, stops = rng.randint(1, 24), [text() for _ in range(rng.randint(0, 3))]
    if route == "/v1/completions":
        prompt = rng.choice([text(), [5, 6], [[5], [6, 7]], [text(), text()]])
        return body | dict(prompt=prompt, max_tokens=limit, stop=stops, n=2, echo=rng.random() < 0.5, logprobs=2)
    use = rng.choice(["none", "free", "format", "strict", "required"])
    form = dict(type="json_schema", name=text(), schema=schema(rng)) if use == "format" else None
    tools = [] if use in ("none", "format") else [dict(name="f", parameters=schema(rng), strict=use == "strict")]
    is_required = use == "required" or (use == "strict" and rng.random() < 0.7)
    effort = rng.choice(["none", "none", "low", "max"])
    user, arguments = dict(role="user", content=text()), {text(): rng.choice(ODD)}
    call = dict(name="f", arguments=json.dumps(arguments))
    last = [dict(role=rng.choice(["user", "user", "user", "system", "assistant"]), content=text())]
    if route == "/v1/chat/completions":
        said = dict(role="assistant", content=text(), reasoning=text(), tool_calls=[dict(id="a", function=call)])
        body |= dict(messages=[user, said, dict(role="tool", tool_call_id="a", content=text()), *last], stop=stops)
        body |= dict(tools=[dict(function=tool) for tool in tools], tool_choice="required" if is_required else None)
        body |= dict(response_format=form and dict(type="json_schema", json_schema=form), logit_bias={"9": 1})
        return body | dict(max_tokens=limit, reasoning_effort=effort, chat_template_kwargs=dict(key=text()))
    if route == "/v1/responses":
        items = [dict(type="function_call", call_id="a", **call), dict(type="function_call_output", output=text())]
        body |= dict(input=[user, dict(type="reasoning", summary=text()), *items, *last], instructions=text())
        body |= dict(tools=[dict(type="namespace", name="n", description=text(), tools=tools), dict(type="web_search")])
        body |= dict(tool_choice="required" if is_required else None, text=dict(format=form))
        return body | dict(max_output_tokens=limit, reasoning=dict(effort=effort))
    said = dict(role="assistant", content=[dict(type="tool_use", id="a", name="f", input=arguments)])
    result = dict(role="user", content=[dict(type="tool_result", tool_use_id="a", content=text())])
    body |= dict(messages=[user, said, result, *last], system=text(), stop_sequences=stops, max_tokens=limit)
    body |= dict(tools=[dict(name="f", input_schema=own["parameters"], strict=own["strict"]) for own in tools])
    return body | dict(tool_choice=dict(type="any" if is_required else "auto"), output_config=dict(format=form))


def spoil(body, rng):
    """Drops one value at any depth, or makes it odd, huge or deep. The limit on new tokens stays."""
    places = []
    containers = [body]
    for container in containers:
        keys = list(container if isinstance(container, dict) else range(len(container)))[:20]
        places += [(container, key) for key in keys if key not in ("max_tokens", "max_output_tokens")]
        containers += [container[key] for key in keys if isinstance(container[key], dict | list)]
    container, key = rng.choice(places)
    old = container[key]
    how = rng.choice(["odd"] * 5 + ["dropped", "long", "many", "deep"])
    if how == "dropped":
        del container[key]
    elif how == "long":
        container[key] = rng.choice(["<", " ", "x", "[", "🦩"]) * rng.choice([20_000, 1_000_000])
    elif how == "many":
        members = old if isinstance(old, list) else [old]
        container[key] = members * (rng.choice([1000, 300_000, 3_000_000]) // len(json.dumps(members)))
    elif how == "deep":
        container[key] = nested(rng.choice([30, 190, 400]), rng.choice([lambda own: [own], lambda own: dict(a=own)]))
    else:
        container[key] = rng.choice(ODD)


def request(seed):
    """A route, and the bytes of a body."""
    rng = random.Random(seed)
    route = ROUTES[seed % len(ROUTES)]
    data = json.dumps(well_formed(rng, route)).encode()
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        body = json.loads(data)  # no part of it is shared, so a huge value is there only once
        spoil(body, rng)
        data = json.dumps(body).encode()
    return route, data[: rng.randrange(len(data))] if rng.random() < 0.02 else data

"""Slow, obvious computations that use nothing from moezoo. `w` is a dictionary of tensors by name."""

import tiny
import torch
from torch.nn.functional import pad, silu, softplus


def random(name, *shape):
    generator = torch.Generator().manual_seed(sum(name.encode()))
    return torch.randn(shape, generator=generator)


def fill(module):
    """Redraws every tensor of the module, and returns them."""
    w = {name: tiny.draw(name, tensor.shape, 0).float() for name, tensor in module.state_dict().items()}
    module.load_state_dict(w)
    return w


def under(w, prefix):
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in w.items() if name.startswith(f"{prefix}.")}


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def unit_rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def norm(w, name, x, eps, groups=1):
    return unit_rms(x.unflatten(-1, (groups, -1)), eps).flatten(-2) * w[f"{name}.weight"]


def swiglu(gate, up, gate_scale=1.0, alpha=1.0, limit=torch.inf, up_offset=0.0):
    gate = (gate * gate_scale).clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + up_offset)


def mlp(w, x, **activation):
    return linear(w, "down_proj", swiglu(linear(w, "gate_proj", x), linear(w, "up_proj", x), **activation))


def experts(w, x, ids, weights, **activation):
    out = torch.zeros_like(x)
    for token, chosen in enumerate(ids):
        for slot, expert in enumerate(chosen):
            own = {name: stack[expert] for name, stack in w.items()}
            out[token] += weights[token, slot] * mlp(own, x[token], **activation)
    return out


def moe(w, x, top_k):
    tokens = x.flatten(0, -2)
    best = linear(w, "router", tokens).topk(top_k)
    return experts(under(w, "experts"), tokens, best.indices, best.values.softmax(-1)).view(x.shape)


def rotate(x, width, theta=500.0, interleaved=False, factor=1.0):
    """Turns the first `width` channels of x [batch, token, head, channel], at positions 0, 1, 2 and so on."""
    out = x.clone()
    for pair in range(width // 2):
        angle = torch.arange(x.shape[1])[:, None] / factor * theta ** (-2 * pair / width)
        first = 2 * pair if interleaved else pair
        second = first + 1 if interleaved else pair + width // 2
        out[..., first] = x[..., first] * angle.cos() - x[..., second] * angle.sin()
        out[..., second] = x[..., second] * angle.cos() + x[..., first] * angle.sin()
    return out


def causal(length, window=None):
    age = torch.arange(length)[:, None] - torch.arange(length)
    return ((age >= 0) & (age < (window or length)))[None]


def attend(q, k, v, scale, visible, sinks=None):
    """q, k and v [batch, token, head, channel]; visible [batch, token, key]"""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    v = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    scores = (torch.einsum("bthc,bshc->bhts", q, k) * scale).exp() * visible[:, None]
    total = scores.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return torch.einsum("bhts,bshc->bthc", scores / total, v).flatten(2)


def attention(w, x, head_dim, scale=None, window=None, eps=None, rotary=True):
    q = linear(w, "q_proj", x).unflatten(-1, (-1, head_dim))
    k = linear(w, "k_proj", x).unflatten(-1, (-1, head_dim))
    v = linear(w, "v_proj", x).unflatten(-1, (-1, head_dim))
    if eps:
        q = norm(w, "q_norm", q, eps)
        k = norm(w, "k_norm", k, eps)
    if rotary:
        q = rotate(q, head_dim)
        k = rotate(k, head_dim)
    mixed = attend(q, k, v, scale or head_dim**-0.5, causal(x.shape[1], window), w.get("sinks"))
    return linear(w, "o_proj", mixed)


def latent_attention(w, x, heads, rotary_width, value_width, eps, gain, visible):
    q = linear(w, "q_b_proj", norm(w, "q_a_layernorm", linear(w, "q_a_proj", x), eps)).unflatten(-1, (heads, -1))
    q = torch.cat([q[..., :-rotary_width], rotate(q[..., -rotary_width:], rotary_width)], -1)
    compressed = linear(w, "kv_a_proj_with_mqa", x)
    latent = norm(w, "kv_a_layernorm", compressed[..., :-rotary_width], eps)
    expanded = linear(w, "kv_b_proj", latent).unflatten(-1, (heads, -1))
    shared_key = rotate(compressed[:, :, None, -rotary_width:], rotary_width)
    k = torch.cat([expanded[..., :-value_width], shared_key.expand(-1, -1, heads, -1)], -1)
    return linear(w, "o_proj", attend(q, k, expanded[..., -value_width:], gain * q.shape[-1] ** -0.5, visible))


def indexed_keys(w, x, query_latent, top_k, rotary_width=0, pool=1, with_tail=False):
    """bool [batch, token, key]: what an indexer lets each token see."""
    keys = linear(w, "wk", x)
    keys = torch.layer_norm(keys, keys.shape[-1:], w["k_norm.weight"], w["k_norm.bias"], 1e-6)
    keys = rotate(keys[:, :, None], rotary_width)[:, :, 0]
    queries = rotate(linear(w, "wq_b", query_latent).unflatten(-1, (-1, keys.shape[-1])), rotary_width)
    batch, length, _ = x.shape
    if pool > 1:
        whole = length // pool * pool
        gates = linear(w, "pool_gate", x)[:, :whole].unflatten(1, (-1, pool)) + w["pool_bias"]
        keys = (keys[:, :whole].unflatten(1, (-1, pool)) * gates.softmax(2)).sum(2)
    products = torch.einsum("bthc,bsc->bths", queries, keys).relu()
    scores = torch.einsum("bths,bth->bts", products, linear(w, "weights_proj", x))
    visible = torch.zeros(batch, length, length, dtype=torch.bool)
    for row in range(batch):
        for token in range(length):
            runs = (token + 1) // pool
            for run in scores[row, token, :runs].topk(min(runs, top_k // pool)).indices:
                visible[row, token, run * pool : (run + 1) * pool] = True
            visible[row, token, runs * pool : token + 1] = with_tail
    return visible


def convolution(w, name, x):
    kernel = w[f"{name}.weight"]
    padded = pad(x.mT, (kernel.shape[-1] - 1, 0))
    return silu(torch.conv1d(padded, kernel, w.get(f"{name}.bias"), groups=len(kernel))).mT


def mamba(w, u, heads, groups, state_size, eps, norm_before_gate, time_step_limit, multipliers):
    inner = w["out_proj.weight"].shape[1]
    sizes = [inner, inner, groups * state_size, groups * state_size, heads]
    parts = linear(w, "in_proj", u).split(sizes, -1)
    z, x, B, C, dt = (part * multiplier for part, multiplier in zip(parts, multipliers, strict=True))
    x, B, C = convolution(w, "conv1d", torch.cat([x, B, C], -1)).split(sizes[1:4], -1)
    x = x.unflatten(-1, (heads, -1, 1))
    B = B.unflatten(-1, (groups, 1, -1)).repeat_interleave(heads // groups, 2)
    C = C.unflatten(-1, (groups, -1, 1)).repeat_interleave(heads // groups, 2)
    dt = softplus(dt + w["dt_bias"]).clamp(*time_step_limit)[..., None, None]
    state = 0
    outputs = []
    for t in range(u.shape[1]):
        state = state * (-dt[:, t] * w["A_log"].exp()[:, None, None]).exp() + dt[:, t] * x[:, t] * B[:, t]
        outputs.append(state @ C[:, t] + w["D"][:, None, None] * x[:, t])
    y = torch.stack(outputs, 1).flatten(2)
    if eps is None:
        return linear(w, "out_proj", y * silu(z))
    if norm_before_gate:
        return linear(w, "out_proj", norm(w, "norm", y, eps, groups) * silu(z))
    return linear(w, "out_proj", norm(w, "norm", y * silu(z), eps, groups))


def delta_attention(w, x, heads, eps, lower_bound):
    q, k, v = (convolution(w, f"{n}_conv1d", linear(w, f"{n}_proj", x)).unflatten(-1, (heads, 1, -1)) for n in "qkv")
    width = q.shape[-1]
    q = q / (q.square().sum(-1, keepdim=True) + 1e-6).sqrt() / width**0.5
    k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    forget = (linear(w, "f_b_proj", linear(w, "f_a_proj", x)) + w["dt_bias"]).unflatten(-1, (heads, -1, 1))
    rate = w["A_log"].exp()[:, None, None]
    log_decay = -rate * softplus(forget) if lower_bound is None else lower_bound * (rate * forget).sigmoid()
    beta = linear(w, "b_proj", x).sigmoid()[..., None, None]
    state = torch.zeros(len(x), heads, width, width)
    outputs = []
    for t in range(x.shape[1]):
        state = state * log_decay[:, t].exp()
        state = state + k[:, t].mT @ (beta[:, t] * (v[:, t] - k[:, t] @ state))
        outputs.append(q[:, t] @ state)
    y = norm(w, "o_norm", torch.stack(outputs, 1), eps).flatten(2)
    return linear(w, "o_proj", y * linear(w, "g_b_proj", linear(w, "g_a_proj", x)).sigmoid())

"""Runs the kernels' object code on one of the emulated CPUs of machines.py.

`Guest` has the methods of `_native.Ops`. Each adds a call to a C program and returns an array that `run` fills.
"""

import re
from math import prod
from types import SimpleNamespace

import numpy as np
import torch
from kernel_cases import held_width

from moezoo.formats import FLOAT_FORMATS, FORMATS, dtype_name

from .machines import DATA, SCRATCH


def literal(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f".{name} = {literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(literal, value)) + "}"
    return "__builtin_inff()" if value == np.inf else str(int(value) if isinstance(value, bool) else value)


class Guest:
    def __init__(self):
        self.exact, self.data, self.calls, self.outputs = True, bytearray(), [], []

    def put(self, array):
        """Copies the memory that the array spans, gaps included, so that its strides hold in the guest."""
        if array is None:
            return 0
        if isinstance(array, torch.Tensor):
            array = array.contiguous().view(torch.uint8).numpy()
        base = array.base if isinstance(array.base, np.ndarray) and not array.flags.c_contiguous else array
        self.data += bytes(-len(self.data) % 64)
        address = DATA + len(self.data) + array.ctypes.data - base.ctypes.data
        self.data += base.tobytes()
        return f"(void *){address:#x}"

    def output(self, *shape, dtype=np.float32):
        array = np.full(shape, np.nan if dtype == np.float32 else -1, dtype)
        self.outputs.append((array, pointer := self.put(array)))
        return array, pointer

    def call(self, op, **fields):
        self.calls.append(f"CALL({op}, {literal(fields)});")

    def handle(self, weight, bias=None):
        count, (rows, cols) = prod(weight.shape[:-2]), weight.shape[-2:]
        steps = [0 if part is None else part.nbytes // count for part in (weight.data, weight.scales, weight.zeros)]
        stored_rows = rows if weight.format in (*FLOAT_FORMATS, "fp8") else rows + -rows % 32
        table = FORMATS[weight.format].kernel_table()
        subscale_step = 0 if weight.subscales is None else weight.subscales.nbytes // count
        scale_format = (
            "float32" if weight.scales is None or weight.format == "mxfp4" else dtype_name(weight.scales.dtype)
        )
        return dict(
            format=f"MZ_{weight.format.upper()}", scale_format=f"MZ_{scale_format.upper()}", rows=rows, cols=cols,
            data=self.put(weight.data), scales=self.put(weight.scales), zeros=self.put(weight.zeros),
            bias=self.put(bias), mins=self.put(weight.mins), subscales=self.put(weight.subscales),
            codebook=self.put(table), subscale_step=subscale_step, row_subscales=subscale_step // stored_rows,
            row_bytes=steps[0] // stored_rows, scale_rows=weight.block[0], scale_cols=weight.block[1],
            row_scales=-(-cols // weight.block[1]), data_step=steps[0], scale_step=steps[1], zero_step=steps[2],
        )  # fmt: skip

    def bind(self, spans, states, firsts, rate=1):
        sequences, after, start = [], [], 0
        for index, ((count, past, padding), state) in enumerate(zip(spans, states, strict=True)):
            sequence = dict(start=start, count=count, past=past, padding=padding)
            if firsts is None:
                array, pointer = self.output(*state.shape)
                sequence |= dict(state=self.put(state), new_state=pointer)
            else:
                self.outputs.append((array := state.copy(), pointer := self.put(state)))
                format = "blocks" if state.dtype == np.int8 else state.dtype.name
                held = dict(format=f"MZ_{format.upper()}", rows=(past + count) // rate - firsts[index], data=pointer)
                steps = dict(cols=held_width(state), data_step=state.strides[0], row_bytes=state.strides[1])
                sequence |= dict(first=firsts[index], held=held | steps)
            sequences += [sequence] if count else []
            after.append(array)
            start += count
        name = f"batch_{len(self.calls)}"
        self.calls.append(f"static mz_sequence {name}_parts[] = {literal(sequences)};")
        self.calls.append(f"static const mz_batch {name} = {literal([len(sequences), start, f'{name}_parts', rate])};")
        return SimpleNamespace(address=f"&{name}", tokens=start, shape=states[0].shape), after

    def linear(self, x, weight, index=0, precise=False):
        return self.head_linear(x[:, None], weight, 0, weight["rows"], False, precise)[:, 0]

    def linear_gradient(self, x, weight):
        sizes = dict(tokens=len(x), heads=1, head_rows=weight["rows"])
        rule = dict(transposed=True, is_gradient=True, exact=self.exact)
        return self.call_for("linear", (len(x), weight["cols"]), weight=weight, **sizes, **rule, x=x)

    def head_linear(self, x, weight, start, stop, transposed, precise=False):
        tokens, heads, _ = x.shape
        out, pointer = self.output(tokens, heads, weight["cols"] if transposed else stop - start)
        rows = dict(heads=heads, first_row=start, head_rows=stop - start, head_step=weight["rows"] // heads)
        self.call(
            "linear",
            weight=weight,
            tokens=tokens,
            **rows,
            transposed=transposed,
            precise=precise,
            exact=self.exact,
            x=self.put(x),
            out=pointer,
        )
        return out

    def experts(self, x, ids, weights, gate, up, down, activation):
        out, pointer = self.output(*x.shape)
        if isinstance(activation, str):
            activation = dict(kind=f"MZ_{activation.upper()}")
        else:
            activation = dict(zip(("gate_scale", "alpha", "limit", "up_offset"), activation, strict=True))
        self.call(
            "experts", gate=gate or [0], up=up, down=down, activation=activation, exact=self.exact,
            experts=ids.max(initial=0) + 1, tokens=len(x), top_k=ids.shape[1],
            x=self.put(x), ids=self.put(ids), weights=self.put(weights), out=pointer,
        )  # fmt: skip
        return out

    def routed(self, x, ids, stack, transposed, summed=False):
        shape = len(ids), 1 if summed else ids.shape[1], stack["cols" if transposed else "rows"]
        sizes = dict(count=ids.max(initial=0) + 1, choices=ids.size, share=ids.shape[1] // x.shape[1])
        rule = dict(summed=ids.shape[1] // shape[1], transposed=transposed, exact=self.exact)
        return self.call_for("routed", shape, stack=stack, **sizes, **rule, x=x, ids=ids)

    def attention_gradient(self, q, k, v, key_channels, of_outputs, scale):
        (tokens, heads, width), given = q.shape, dict(keys=k, values=v, key_channels=key_channels)
        sizes = dict(tokens=tokens, heads=heads, kv_heads=len(k), width=width, value_width=of_outputs.shape[2])
        given = {name: self.put(x) for name, x in (given | dict(queries=q, of_outputs=of_outputs)).items()}
        results = [np.zeros((heads, *x.shape[1:]), np.float32) for x in (key_channels, k, v)]
        places = dict(zip(("of_queries", "of_keys", "of_values"), map(self.filled, results), strict=True))
        self.call("attention_gradient", **sizes, scale=scale, **given, **places)
        return results

    def call_for(self, op, shape, dtype=np.float32, **fields):
        """Copies the arrays among the fields into the guest, and returns the output."""
        out, pointer = self.output(*shape, dtype=dtype)
        for name, value in fields.items():
            if value is None or isinstance(value, np.ndarray):
                fields[name] = self.put(value)
        self.call(op, **fields, out=pointer)
        return out

    def lookup(self, ids, table, first=None):
        share = dict(is_share=first is not None, first=first or 0)
        return self.call_for("lookup", (len(ids), table["cols"]), table=table, tokens=len(ids), ids=ids, **share)

    def angles(self, positions, frequencies, amplitude):
        (cos, to_cos), (sin, to_sin) = (self.output(len(positions), len(frequencies)) for _ in range(2))
        self.call(
            "angles", tokens=len(positions), pairs=len(frequencies), amplitude=amplitude, positions=self.put(positions),
            frequencies=self.put(frequencies), cos=to_cos, sin=to_sin,
        )  # fmt: skip
        return cos, sin

    def norm(self, x, weight, bias, eps, centered):
        rule = dict(eps=eps, centered=centered)
        return self.call_for("norm", x.shape, rows=len(x), width=x.shape[1], **rule, x=x, weight=weight, bias=bias)

    def sinkhorn(self, logits, rounds, eps):
        sizes = dict(tokens=len(logits), size=logits.shape[1])
        return self.call_for("sinkhorn", logits.shape, **sizes, rounds=rounds, eps=eps, logits=logits)

    def mix(self, weights, streams):
        (tokens, inputs, outputs), width = weights.shape, streams.shape[2]
        sizes = dict(tokens=tokens, inputs=inputs, outputs=outputs, width=width)
        return self.call_for("mix", (tokens, outputs, width), **sizes, weights=weights, streams=streams)

    def combine(self, x, gain, offset, function, low, high):
        def operand(array, pointer=None):
            steps = [stride // 4 for stride in np.broadcast_to(array, x.shape).strides]
            return dict(data=pointer or self.put(array), steps=steps)

        out, pointer = self.output(*x.shape)
        self.call(
            "combine", sizes=list(x.shape), function=f"MZ_{function.upper()}", low=low, high=high,
            x=operand(x), gain=operand(gain), offset=operand(offset), out=operand(out, pointer),
        )  # fmt: skip
        return out

    def rope(self, x, cos, sin, interleaved, trailing=False):
        sizes = dict(tokens=prod(x.shape[:2]), heads=x.shape[2], width=x.shape[3], pairs=cos.shape[2])
        return self.call_for(
            "rope", x.shape, **sizes, interleaved=interleaved, trailing=trailing, x=x, cos=cos, sin=sin
        )

    def route(self, logits, bias, *rule, expert_scales=None, table=None, token_ids=None):
        names = "top_k", "sigmoid", "normalize", "scale", "groups", "top_groups", "sqrt_softplus"
        rule = dict(zip(names, rule, strict=True))
        (ids, to_ids), (weights, to_weights) = (
            self.output(len(logits), rule["top_k"], dtype=t) for t in (np.int64, np.float32)
        )
        self.call(
            "route",
            tokens=len(logits),
            experts=logits.shape[1],
            **rule,
            logits=self.put(logits),
            selection_bias=self.put(bias),
            expert_scales=self.put(expert_scales),
            vocabulary=0 if table is None else len(table),
            table=self.put(table),
            token_ids=self.put(token_ids),
            ids=to_ids,
            weights=to_weights,
        )
        return ids, weights

    def store(self, batch, x):
        self.call("store", batch=batch.address, heads=x.shape[1], width=x.shape[2], x=self.put(x))

    def attention(self, keys, values, q, value_width, scale, sinks, window, selection=None, entries=None):
        return self.call_for(
            "attention", (*q.shape[:2], value_width), keys=keys.address, values=values.address, heads=q.shape[1],
            kv_heads=keys.shape[0], width=q.shape[2], value_width=value_width, window=window or 1 << 30, scale=scale,
            places=0 if selection is None else selection.shape[1], queries=q, selection=selection, sinks=sinks,
            exact=self.exact, entries=entries and entries.address,
        )  # fmt: skip

    def select(self, keys, q, weights, top_k, pool, with_tail):
        best, tail = top_k // pool, (pool - 1) * with_tail
        return self.call_for(
            "select", (len(q), best * pool + tail), np.int32, keys=keys.address, heads=q.shape[1], width=q.shape[2],
            pool=pool, best=best, tail=tail, queries=q, weights=weights,
        )  # fmt: skip

    def pool(self, batch, bias):
        pool, width = bias.shape
        return self.call_for("pool", (batch.tokens, width), batch=batch.address, pool=pool, width=width, bias=bias)

    def compress(self, batch, bias, overlap):
        rate, width = len(bias), bias.shape[1] // (1 + overlap)
        starts, pointer = self.output(batch.tokens, dtype=np.int64)
        fields = dict(batch=batch.address, rate=rate, width=width, overlap=overlap, bias=bias, starts=pointer)
        return self.call_for("compress", (batch.tokens, width), **fields), starts

    def convolution(self, batch, weight, bias):
        fields = dict(batch=batch.address, channels=len(weight), kernel_size=weight.shape[2], weight=weight, bias=bias)
        return self.call_for("convolution", (batch.tokens, len(weight)), **fields)

    def mamba(self, batch, x, log_decay, B, C):
        _, groups, heads, width = x.shape
        sizes = dict(groups=groups, heads=groups * heads, width=width, size=B.shape[2])
        return self.call_for("mamba", x.shape, batch=batch.address, **sizes, x=x, log_decay=log_decay, B=B, C=C)

    def delta(self, batch, q, k, v, decay, beta):
        sizes = dict(heads=v.shape[1], key_heads=q.shape[1], key_width=q.shape[2], value_width=v.shape[2])
        sizes["decays"] = decay.shape[2]
        return self.call_for("delta", v.shape, batch=batch.address, **sizes, q=q, k=k, v=v, decay=decay, beta=beta)

    def sample(self, scores, sharpness, top_k, top_p, min_p, uniform):
        rule = dict(sharpness=sharpness, top_k=top_k, top_p=top_p, min_p=min_p, uniform=uniform)
        return self.call_for("sample", (1,), np.int64, count=len(scores), **rule, scores=scores)

    def filled(self, array):
        """An argument that the call writes to."""
        self.outputs.append((array, pointer := self.put(array)))
        return pointer

    def quantize(self, values, source, format, data, scales, zeros=None):
        self.call(
            "quantize", source=f"MZ_{source.upper()}", format=f"MZ_{format.upper()}", rows=len(values),
            cols=values.shape[1], values=self.put(values), data=self.filled(data), scales=self.filled(scales),
            zeros=0 if zeros is None else self.filled(zeros),
        )  # fmt: skip

    def pack(self, codes, bits, paired, data):
        sizes = dict(rows=len(codes), row_bytes=codes.shape[1], lines=data.shape[1])
        self.call("pack", **sizes, bits=bits, paired=paired, codes=self.put(codes), data=self.filled(data))

    def repack(self, blocks, first_byte, moves, items, out):
        sizes = dict(zip(("count", "rows", "blocks", "block_bytes"), blocks.shape, strict=True))
        self.call(
            "repack", **sizes, first_byte=first_byte, words=max(moves[:, 1][moves[:, 1] < 63]) + 1, items=items,
            item_bytes=out.shape[-1] // 16, move_count=len(moves), moves=self.put(moves), source=self.put(blocks),
            out=self.filled(out),
        )  # fmt: skip

    def run(self, folder, machine, force=None):
        """Returns the name of the kernels that the dispatcher chose, and whether every call finished."""
        assert len(self.data) < SCRATCH - DATA
        chosen = machine.isa_pointer(force) if force else "best_isa()"
        prints = [f"print_bytes({pointer}, {array.nbytes});" for array, pointer in self.outputs]
        (folder / "calls.h").write_text(
            "\n".join([f"const mz_isa *isa = {chosen};", "print_line(isa->name);", *self.calls, *prints])
        )
        name, *lines = re.findall(r"@(\w*)\$", machine.run(folder, self.data).decode(errors="replace"))
        finished = len(lines) == len(self.outputs) + 1 and lines[-1] == "finished"
        for (array, _), line in zip(self.outputs, lines, strict=False) if finished else ():
            array[...] = np.frombuffer(bytes.fromhex(line), array.dtype).reshape(array.shape)
        return name, finished

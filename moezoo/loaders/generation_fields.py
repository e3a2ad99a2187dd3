"""The types of the generation settings. transformers checks few of them, and the rest fail in the middle of a reply."""

from collections.abc import Mapping
from contextlib import suppress
from types import UnionType
from typing import get_args, get_origin

# (type, the type in words, fields). Any field may be null.
FIELD_TYPES: list[tuple[object, str, str]] = [
    (
        int,
        "a whole number",
        """max_length max_new_tokens min_length min_new_tokens num_beams num_beam_groups num_return_sequences top_k
        no_repeat_ngram_size encoder_no_repeat_ngram_size pad_token_id bos_token_id forced_bos_token_id max_cache_len
        num_assistant_tokens prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
        target_lookbehind prefill_chunk_size""",
    ),
    (
        float,
        "a number",
        """max_time temperature top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty length_penalty
        encoder_repetition_penalty guidance_scale penalty_alpha diversity_penalty assistant_confidence_threshold
        assistant_ensemble_weight""",
    ),
    (
        bool,
        "true or false",
        """do_sample use_mtp use_cache renormalize_logits remove_invalid_values token_healing output_attentions
        output_hidden_states output_scores output_logits return_dict_in_generate is_assistant disable_compile
        low_memory""",
    ),
    (str, "a string", "num_assistant_tokens_schedule speculation_type"),
    (dict, "an object", "cache_config watermarking_config compile_config continuous_batching_config"),
    (bool | str, 'true, false or "never"', "early_stopping"),
    (str | list[str], "a string or a list of strings", "stop_strings"),
    (str | list[int], "a string or a list of layers", "dola_layers"),
    (int | list[int], "a token id or a list of them", "eos_token_id forced_eos_token_id decoder_start_token_id"),
    (list[int], "a list of token ids", "suppress_tokens begin_suppress_tokens"),
    (list[list[int]], "a list of lists of token ids", "bad_words_ids"),
    (list, "a list", "constraints force_words_ids"),
    (tuple[int, float], "a start and a factor", "exponential_decay_length_penalty"),
    (list[tuple[list[int], float]] | dict, "a list of [token ids, bias] pairs", "sequence_bias"),
]


def typed_fields(fields: Mapping[str, object]) -> dict[str, object]:
    """The fields, with each number in the type that transformers expects. Raises ValueError for a wrong type."""
    typed = dict(fields)
    for kind, words, names in FIELD_TYPES:
        for name in names.split():
            if (value := fields.get(name)) is not None:
                try:
                    typed[name] = _as_type(value, kind)
                except (TypeError, OverflowError):
                    raise ValueError(f"{name} must be {words}, not {value!r}") from None
    return typed


def _as_type(value: object, kind: object) -> object:
    """Some JSON writers turn 4 into 4.0, and others 7.0 into 7."""
    origin = get_origin(kind)
    members = get_args(kind)
    if type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if origin is list and isinstance(value, list):
        return [_as_type(item, members[0]) for item in value]
    if origin is tuple and isinstance(value, list) and len(value) == len(members):
        return list(map(_as_type, value, members))
    if origin is UnionType:
        for member in members:
            with suppress(TypeError):
                return _as_type(value, member)
    raise TypeError

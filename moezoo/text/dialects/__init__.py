"""The syntaxes of reasoning and tool calls, one in each file, and the choice among them."""

from collections.abc import Collection

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.deepseek import DeepSeek
from moezoo.text.dialects.deepseek_fenced import DeepSeekFenced
from moezoo.text.dialects.dsml import Dsml, DsmlV4
from moezoo.text.dialects.gemma import Gemma
from moezoo.text.dialects.glm import Glm
from moezoo.text.dialects.granite import Granite
from moezoo.text.dialects.harmony import Harmony
from moezoo.text.dialects.hermes import Hermes
from moezoo.text.dialects.kimi import Kimi
from moezoo.text.dialects.minimax import MiniMax
from moezoo.text.dialects.mistral import Mistral
from moezoo.text.dialects.mistral_args import MistralArgs
from moezoo.text.dialects.plain import Plain
from moezoo.text.dialects.qwen_xml import QwenXml
from moezoo.text.dialects.tags import CallReader

__all__ = ["CallReader", "Dialect", "register_dialect"]

# The last is asked first, so a dialect comes after any whose sign its templates also have.
DIALECTS: dict[str, type[Dialect]] = {
    dialect.name: dialect
    for dialect in (
        Plain,
        Hermes,
        Granite,
        Glm,
        QwenXml,
        MiniMax,
        Kimi,
        Gemma,
        Mistral,
        MistralArgs,
        DeepSeek,
        DeepSeekFenced,
        Dsml,
        DsmlV4,
        Harmony,
    )
}


def register_dialect(dialect: type[Dialect]) -> None:
    """It takes the place of any dialect of the same name. With a new name, it is asked before all earlier ones."""
    DIALECTS[dialect.name] = dialect


def find_dialect(source: str, controls: Collection[str]) -> Dialect:
    """For a chat template and its tokenizer's control tokens."""
    # A template that takes tools but shows no call leaves the syntax to the model's training.
    places = (source, controls) if "tools" in source else (source,)
    found = (dialect for place in places for dialect in reversed(DIALECTS.values()) if dialect.recognises(place))
    return next(found, DIALECTS[Plain.name])(source, controls)

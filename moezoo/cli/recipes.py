"""`moezoo recipe`: the shell command that starts a coding agent on a running server. It changes none of its files."""

import json
import os
import shlex
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

PATIENCE_MS = 3_600_000  # a first prompt can take many minutes on a CPU
KEY = '"${MOEZOO_API_KEY:-unused}"'  # for the shell to fill in, so that the key is never printed


class Server(NamedTuple):
    url: str  # without /v1
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """That an agent keeps free for a reply."""
        return min(self.context // 8, 32_000)

    @property
    def result_tokens(self) -> int:
        """Of one tool's result. A larger one could fill the context before the agent can compact."""
        return min(self.context // 10, 25_000)


def recipe(agent: str, url: str) -> str:
    words = dict(codex=_codex, claude=_claude, opencode=_opencode)[agent](_ask(url))
    return " \\\n    ".join(words)


def _codex(server: Server) -> list[str]:
    settings = {
        "model": server.model,
        "model_provider": "moezoo",
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.reply_tokens - server.result_tokens,
        "tool_output_token_limit": server.result_tokens,
        "model_providers.moezoo.name": "moezoo",
        "model_providers.moezoo.base_url": f"{server.url}/v1",
        "model_providers.moezoo.env_key": "MOEZOO_API_KEY",
        "model_providers.moezoo.wire_api": "responses",
        "model_providers.moezoo.stream_idle_timeout_ms": PATIENCE_MS,
    }
    flags = [shlex.quote(f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in settings.items()]
    return [f"MOEZOO_API_KEY={KEY} codex", *(f"-c {flag}" for flag in flags)]


def _claude(server: Server) -> list[str]:
    settings = dict(
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_MODEL=server.model,
        API_TIMEOUT_MS=PATIENCE_MS,
        CLAUDE_STREAM_IDLE_TIMEOUT_MS=PATIENCE_MS,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=server.context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=server.reply_tokens,
        CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS=server.result_tokens,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
    )
    assignments = [f"{name}={shlex.quote(str(value))}" for name, value in settings.items()]
    return [f"ANTHROPIC_AUTH_TOKEN={KEY}", *assignments, "claude"]


def _opencode(server: Server) -> list[str]:
    options = dict(baseURL=f"{server.url}/v1", apiKey="{env:MOEZOO_API_KEY}", timeout=PATIENCE_MS)
    # The model has a fixed id, since opencode would expand {env:...} and {file:...} in a name.
    model = dict(limit=dict(context=server.context, output=server.reply_tokens))
    provider = dict(npm="@ai-sdk/openai-compatible", name="moezoo", options=options, models=dict(local=model))
    config = dict(model="moezoo/local", provider=dict(moezoo=provider))
    return [f"MOEZOO_API_KEY={KEY}", f"OPENCODE_CONFIG_CONTENT={shlex.quote(json.dumps(config))}", "opencode"]


def _ask(url: str) -> Server:
    url = url.rstrip("/").removesuffix("/v1")
    if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
        raise ValueError(f"--url must start with http:// or https://, but it is {url!r}")
    request = urllib.request.Request(f"{url}/v1/models")
    request.add_unredirected_header("Authorization", f"Bearer {os.environ.get('MOEZOO_API_KEY', '').strip()}")
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            (model,) = json.load(response)["data"]
        return Server(url, str(model["id"]), int(model["max_model_len"]))
    except urllib.error.HTTPError as error:
        cure = "set MOEZOO_API_KEY to its key" if error.code == 401 else "see --url"
        raise ValueError(f"the server at {url} answered with status {error.code}; {cure}") from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise ValueError(f"no server answers at {url} ({reason}); start `moezoo serve` first, or see --url") from None
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"the server at {url} is not moezoo's; see --url") from None

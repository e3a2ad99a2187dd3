"""`moezoo serve`"""

import ipaddress
import signal
import sys
from types import FrameType
from typing import Any

from moezoo.cli.text import advise_on_numa, open_tokenizer
from moezoo.engine.cache_files import CacheFiles
from moezoo.hf.pretrained import from_pretrained
from moezoo.loaders.memory import gibibytes
from moezoo.parallel.ranks import own_rank
from moezoo.server.log import log_to_terminal
from moezoo.server.run import STOPPING_SECONDS, Server, bind
from moezoo.server.service import Service, Settings

SIGNALS = signal.SIGINT, signal.SIGTERM


def serve(name: str, host: str, port: int, loading: dict[str, Any], settings: Settings) -> None:
    listener = None if loading["expert_parallel"] and own_rank() else bind(host, port)
    if settings.cache_dir:
        CacheFiles(settings.cache_dir, settings.disk_bytes)  # a folder that cannot be used fails before the long load
    tokenizer = open_tokenizer(name, loading)
    advise_on_numa("serve", loading)
    service = Service(from_pretrained(name, **loading), tokenizer, settings)
    if listener is None:  # the first rank says when to stop
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        service.worker.run()
        return
    address, port = listener.getsockname()[:2]
    settings.is_local = ipaddress.ip_address(address).is_loopback
    if not (settings.is_local or settings.api_keys):
        print(f"warning: anyone who can reach {address} can use this server; set --api-key", file=sys.stderr)
    server = Server(service, listener)

    def stop(number: int, _: FrameType | None) -> None:
        if server.http.should_exit and number == signal.SIGINT:
            raise KeyboardInterrupt
        print(
            f"Stopping. The running replies have {STOPPING_SECONDS} s to end; Ctrl-C stops them now.", file=sys.stderr
        )
        server.stop()

    for number in SIGNALS:
        signal.signal(number, stop)
    trained = getattr(service.model.config.get_text_config(), "max_position_embeddings", None)
    if trained and service.context > trained:
        print(f"warning: --context-length is beyond the model's own {trained:,} tokens", file=sys.stderr)
    url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
    sizes = f"{service.context:,} tokens of context, {gibibytes(service.cache_bytes)} of cache"
    print(f"Serving {settings.name} at {url} ({sizes})", file=sys.stderr, flush=True)
    print(
        f"For a coding agent's settings, run: moezoo recipe codex --url {url} (or claude, or opencode)", file=sys.stderr
    )
    log_to_terminal()
    server.run()

"""The server's two threads: the caller's runs the engine, and another speaks HTTP."""

import socket
import sys
import threading
import time

import uvicorn

from moezoo.server.answer import UNREAD_SECONDS
from moezoo.server.app import make_app
from moezoo.server.service import Service

STOPPING_SECONDS = 30  # that the accepted requests have to finish


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet: a busy port is found before the model loads, and no client waits for that."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from None
    return listener


class Server:
    def __init__(self, service: Service, listener: socket.socket) -> None:
        self.worker = service.worker
        self.listener = listener
        if (
            sys.platform == "linux"
        ):  # a reply that is never read would otherwise hold its connection and memory for good
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
        listener.listen()
        config = uvicorn.Config(
            make_app(service), log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75
        )
        self.http = uvicorn.Server(config)
        self._stopping = threading.Event()

    def run(self) -> None:
        """Until `stop`, and then until the running replies have ended or their time is up."""
        thread = threading.Thread(target=self._speak_http, daemon=True)
        thread.start()
        threading.Thread(target=self._end_stragglers, daemon=True).start()
        try:
            self.worker.run()
        finally:
            self.stop()
            thread.join(5)  # for the clients to hear of a failure

    def stop(self) -> None:
        if not self.http.should_exit:
            self.http.should_exit = True
            self._stopping.set()

    def _end_stragglers(self) -> None:
        """The engine tells those who still listen why their replies end, and `run` waits for nobody else."""
        self._stopping.wait()
        time.sleep(STOPPING_SECONDS)
        self.worker.stop()

    def _speak_http(self) -> None:
        try:
            self.http.run([self.listener])
        finally:
            self.worker.stop()

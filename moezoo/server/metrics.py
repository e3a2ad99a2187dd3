"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from moezoo.server.worker import Worker

WAITS = 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800  # seconds


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        prefixes = worker.jobs.engine.scheduler.prefixes
        assert prefixes is not None
        for name, meaning, value in (
            ("requests_running", "Sequences in the engine", lambda: len(worker.jobs.running)),
            ("requests_waiting", "Sequences in the queue", lambda: worker.waiting),
            ("prefix_bytes", "Memory of the finished sequences that are kept", lambda: prefixes.nbytes),
        ):
            Gauge(f"moezoo_{name}", meaning, registry=registry).set_function(value)
        self.responses = Counter("moezoo_responses", "HTTP responses", ["status"], registry=registry)
        self.prompt_tokens = Counter("moezoo_prompt_tokens", "Tokens of prompts, cached or not", registry=registry)
        self.cached_tokens = Counter("moezoo_cached_tokens", "Tokens of prompts that were reused", registry=registry)
        self.generated_tokens = Counter("moezoo_generated_tokens", "Tokens of ended replies", registry=registry)
        self.first_token = Histogram(
            "moezoo_time_to_first_token_seconds", "From joining the queue", buckets=WAITS, registry=registry
        )

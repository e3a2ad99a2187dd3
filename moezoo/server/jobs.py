"""The server's side of the engine: each spec becomes a request, and its listener hears how that goes."""

from functools import partial
from typing import Any

from torch import Tensor

from moezoo.engine.cache_files import CacheFiles
from moezoo.engine.disk_cache import DiskCache
from moezoo.engine.images import Image, PlacedImage
from moezoo.engine.lookup import LOOKUP_DRAFTS
from moezoo.engine.loop import Engine
from moezoo.engine.sequence import SequenceRequest
from moezoo.errors import RankError
from moezoo.server.matchers import Matchers
from moezoo.server.scores import LogitsProcessors, scored
from moezoo.server.spec import Listener, Scored, SequenceSpec
from moezoo.text.images import patches_of
from moezoo.text.template import Template


def _placed(model: Any, spec: SequenceSpec) -> list[PlacedImage]:
    placed = []
    for start, tokens, digest in spec.images:
        image = Image(model, tokens, bytes.fromhex(digest), partial(patches_of, spec.files[digest], model.vision))
        placed.append(PlacedImage(image, 0, start, start + tokens))
    return placed


class Job:
    def __init__(self, model: Any, spec: SequenceSpec, listener: Listener, processors: LogitsProcessors) -> None:
        self.spec = spec
        self.listener = listener
        self.processors = processors
        self._prompt_scores = [Scored(spec.ids[0], None, [])] if spec.scores_prompt else []
        self.request = SequenceRequest(
            model,
            spec.ids,
            processors.sampler,
            max(spec.max_tokens, 1),
            spec.end_tokens,
            images=_placed(model, spec),
            streamer=self,
            use_mtp=model.mtp is not None,
            lookup_tokens=LOOKUP_DRAFTS if spec.lookup else None,
            branch_points=spec.branch_points,
            boundaries=spec.boundaries,
            owner=spec.owner,
            score=self._score if spec.scores_prompt else None,
        )

    def put(self, tokens: Tensor) -> None:
        if not self.request.last_tokens:
            self.listener.begin(self.request.cached_tokens, self._prompt_scores)
        token = int(tokens)
        self.listener.put(token, self.processors.chosen(token))

    def end(self, error: Exception | None) -> None:
        self.request.streamer = self.request.score = None  # which point back here
        self.listener.end(error)

    def _score(self, place: int, logits: Tensor, tokens: Tensor) -> None:
        self._prompt_scores[place:] = scored(logits, tokens, self.spec.logprobs or 0)


class Jobs:
    """The sequences that have not ended, by the number that all ranks know each under."""

    def __init__(
        self,
        model: Any,
        matchers: Matchers,
        cache_bytes: int,
        max_running: int,
        template: Template | None = None,
        files: CacheFiles | None = None,
    ) -> None:
        self.engine = Engine(model, cache_memory=cache_bytes / 2**30, max_running=max_running, shortest_first=True)
        self.matchers = matchers
        self.template = template
        self.disk = DiskCache(model, files, most_pending_bytes=cache_bytes // 2) if files else None
        assert self.engine.scheduler.prefixes
        self.engine.scheduler.prefixes.disk = self.disk
        self.by_number: dict[int, Job] = {}  # the oldest first

    @property
    def running(self) -> list[Job]:
        return [job for job in list(self.by_number.values()) if job.request.cache]

    @property
    def is_decoding(self) -> bool:
        return False in [request.is_reading_prompt for request in self.engine.scheduler.running]

    def submit(self, number: int, spec: SequenceSpec, listener: Listener) -> None:
        model = self.engine.model
        try:
            self.by_number[number] = Job(
                model, spec, listener, LogitsProcessors(spec, self.matchers, model.model.kernels, self.template)
            )
        except Exception as error:
            if model.ranks and not isinstance(error, ValueError):
                raise RankError(f"this rank could not take a request that the others did: {error!r}") from error
            listener.end(error)
            return
        self.engine.scheduler.add(self.by_number[number].request)

    def cancel(self, number: int) -> None:
        """What it has read is kept, so a client that gave up and asks again goes on from there."""
        if number in self.by_number:
            self.by_number[number].request.cancel()
            self.engine.scheduler.retire(self.engine.fail)
            self.by_number.pop(number).end(None)

    def keep_unfinished(self) -> None:
        """When the server stops, what has been read so far goes to the disk too."""
        if self.disk:
            for job in self.by_number.values():
                job.request.cancel()
            self.engine.scheduler.retire(self.engine.fail)
            self.disk.flush()

    def take_step(self, chunk: int) -> None:
        """Reads at most `chunk` tokens of prompts. A request that fails ends alone, with its own error."""
        self.engine.chunk = chunk
        failures = self.engine.try_step()
        for job in self.by_number.values():
            if job.request.cache and not job.request.last_tokens:
                job.listener.progress(job.request.cached_tokens, job.request.cache.length)
        for number in [number for number, job in self.by_number.items() if job.request.done]:
            job = self.by_number.pop(number)
            job.end(failures.get(job.request))

class CheckpointError(Exception):
    """A fault in a checkpoint's files. The message names the file or tensor."""


class RankError(RuntimeError):
    """Another process of an expert-parallel model has stopped or fallen out of step."""


class CacheOverflow(ValueError):
    def __str__(self) -> str:
        return 'a key or value is beyond 65,504, the most that the cache holds; load with cache_dtype="float32"'

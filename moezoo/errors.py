class CheckpointError(Exception):
    """A fault in a checkpoint's files. The message names the file or tensor."""


class RankError(RuntimeError):
    """Another process of an expert-parallel model has stopped or fallen out of step."""


class CacheOverflow(Exception):
    """A kernel was asked to store a value beyond 65,504 in float16. Its caller widens the cache and stores it again."""

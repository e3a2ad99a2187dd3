class CheckpointError(Exception):
    """A fault in a checkpoint's files. The message names the file or tensor."""


class RankError(RuntimeError):
    """Another process of an expert-parallel model has stopped or fallen out of step."""

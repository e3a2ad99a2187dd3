"""Requests and the step that runs many of them: scheduling, prefix caching, drafting, sampling and replay."""

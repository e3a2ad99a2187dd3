"""Capture and replay; one step over many sequences; sampling and drafting."""

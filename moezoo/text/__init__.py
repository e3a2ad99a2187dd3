"""Chat templates, conversations and reply parsers."""

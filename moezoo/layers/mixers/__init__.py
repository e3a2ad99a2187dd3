"""The layers through which a token sees the earlier ones. Each declares its states in `new_cache`."""

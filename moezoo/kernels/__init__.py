"""Weight formats, and the fast forms of the ops that `moezoo.layers` defines."""

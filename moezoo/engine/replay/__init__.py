"""Recording a decode step, replaying it, and knowing when the record is stale."""

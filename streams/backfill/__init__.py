"""Fills the views that were added to an existing state, from the history in Kafka."""

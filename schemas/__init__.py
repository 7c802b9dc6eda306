"""Events, predictions, settings, field mappings and history tables."""

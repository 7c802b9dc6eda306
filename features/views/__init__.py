"""Windowed views: the aggregations that a `features` file declares. See docs/features.md."""

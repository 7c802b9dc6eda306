"""The live map and its read-only JSON API."""

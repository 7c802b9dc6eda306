"""The query API: parses HTTP requests, runs them on the workers that own the state, and merges the results."""

"""Pure conversions of stored rows from state format 1 to format 2."""

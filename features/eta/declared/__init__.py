"""The features that a deployment adds to the ETA models: extra fields, views and derived functions."""

"""Describes, converts and fuses the models that a pipeline descriptor names."""

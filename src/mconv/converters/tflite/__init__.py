"""TFLite, which is a source only."""

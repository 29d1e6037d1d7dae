"""Recognises, repairs and safely writes model files."""

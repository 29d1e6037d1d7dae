"""Converts many models, each in a process of its own, and only those that changed."""

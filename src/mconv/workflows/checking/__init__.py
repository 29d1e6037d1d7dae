"""Runs a check, and writes the files that report it."""

"""Readers and writers, one package per format, and what they share."""

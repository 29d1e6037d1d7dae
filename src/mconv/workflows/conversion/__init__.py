"""Converts one model, checks the result, and only then puts it in place."""

"""Turns the description of the inputs into arrays."""

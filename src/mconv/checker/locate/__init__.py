"""Finds the first layer at which two models differ."""

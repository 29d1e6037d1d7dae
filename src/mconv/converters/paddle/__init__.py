"""Paddle, which is a source only."""

"""Seeded random models, converted on every route and run in the real runtimes. See docs/internals/random-graphs.md."""

"""The tables of ops and layers that are run on every route."""

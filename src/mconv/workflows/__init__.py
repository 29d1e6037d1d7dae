"""The jobs behind the public functions: converting, checking, calibrating, reducing, inspecting and batches."""

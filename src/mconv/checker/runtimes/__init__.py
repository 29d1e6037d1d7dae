"""Child processes, and one runner for each runtime. Each computes in true float32, with telemetry off."""

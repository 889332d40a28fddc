"""HTTP from the worker: probes, status, metrics and checked reads."""

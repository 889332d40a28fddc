"""The loops that keep a replica up to date."""

"""Two regions under load and real faults, judged by a record of what was sent. See `scripts/soak`."""

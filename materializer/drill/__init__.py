"""The failback drill: a script of events, a record of what came of them, and a verdict from that alone."""

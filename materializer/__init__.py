"""Keeps corrected and forgotten agent memories that way, whatever is replayed.

The public surface is the `materializer` command and the Avro schema. Every module is internal.
"""

__all__: list[str] = []

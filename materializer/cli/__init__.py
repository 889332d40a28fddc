"""The `materializer` command. Each module parses, calls and prints."""

"""Redis: keys, commits and reads. The only importer of `redis`."""

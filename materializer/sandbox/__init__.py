"""A throwaway Redis and broker on loopback, for the demo and for trying things out."""

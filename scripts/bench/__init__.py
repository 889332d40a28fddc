"""Benchmarks on real Apache Kafka and Redis. `scripts/benchmark` runs them."""

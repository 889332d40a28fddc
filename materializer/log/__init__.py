"""Kafka, Avro framing and event files. The only importer of `confluent_kafka` and `fastavro`."""

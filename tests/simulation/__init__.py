"""The production worker under a seeded scheduler, on real Redis, with stand-ins for Kafka and the clock."""

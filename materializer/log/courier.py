"""Sends a caller's events at once and waits for Kafka's answer. Threads can share one."""

from collections.abc import Sequence
from functools import partial
from typing import Final

from confluent_kafka import KafkaError, KafkaException, Message

from materializer.core.events import MemoryEvent
from materializer.core.places import Partition
from materializer.errors import Unavailable
from materializer.log import clients, framing
from materializer.log.clients import Brokers
from materializer.log.producer import event_producer

_POLL_S: Final = 0.002  # Another thread's poll may take our answer, so ours must end by itself.


class Courier:
    def __init__(self, brokers: Brokers, topic: str, delivery_ms: int) -> None:
        self._brokers, self.topic = brokers, topic
        self._producer = event_producer(brokers, linger_ms=0, delivery_ms=delivery_ms)

    def send(self, events: Sequence[MemoryEvent]) -> list[tuple[Partition, int]]:
        """Returns where each landed. Raises Unavailable, and then any may or may not be in the log."""
        answers: list[KafkaError | None] = []
        places: dict[int, tuple[Partition, int]] = {}

        def note(number: int, error: KafkaError | None, message: Message) -> None:
            places[number] = Partition(self.topic, message.partition() or 0), message.offset() or 0
            answers.append(error)

        for number, event in enumerate(events):
            key, value = framing.key_of(event), framing.encode(event)
            while True:
                try:
                    self._producer.produce(self.topic, value, key, on_delivery=partial(note, number))
                    break
                except BufferError:
                    self._producer.poll(_POLL_S)
                except KafkaException as error:
                    raise self._failure(clients.explain(error)) from None
                finally:
                    self._check(answers[-1:])
        while len(answers) < len(events):
            self._producer.poll(_POLL_S)
        self._check(answers)
        return [places[number] for number in range(len(events))]

    def _check(self, answers: list[KafkaError | None]) -> None:
        if failures := [answer for answer in answers if answer is not None]:
            raise self._failure(failures[0].str())

    def _failure(self, cause: str) -> Unavailable:
        cause += clients.trouble(self._brokers)
        return Unavailable(f"Kafka at {self._brokers} did not confirm an event for {self.topic!r}: {cause}")

"""The opt-in policy that settles conflicts by newest epoch, through an ordinary merging write."""

from contextlib import suppress
from typing import Final

import structlog

from materializer.core import authoring
from materializer.log.outbox import Outbox
from materializer.store import keys, scanning
from materializer.store.connection import Connection
from materializer.store.view import Stale

log = structlog.get_logger()

_STEP: Final = 200


def step(connection: Connection, outbox: Outbox) -> None:
    ids, has_lease = connection.pipeline([("SRANDMEMBER", keys.FORKS, _STEP), ("EXISTS", keys.LEASE)])
    if not (ids and has_lease):
        return  # What settles or forgets them may be further on in the log.
    ledger, sent = scanning.roots(connection, ids), 0
    for id_ in ids:
        with suppress(Stale):
            if event := authoring.settlement(ledger, id_):
                outbox.send(event)
                sent += 1
    if sent:
        log.info("settling_forks", memories=sent)

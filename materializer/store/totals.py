"""The store's running totals, read at one instant."""

from dataclasses import dataclass

from materializer.core.closing import GAUGES
from materializer.core.digest import DIGEST_BYTES
from materializer.core.intake import OUTCOMES
from materializer.core.places import Partition, Position
from materializer.store import holes, keys, meta, setup
from materializer.store.connection import Connection, fields
from materializer.store.holes import Hole
from materializer.store.positions import POSITION


@dataclass(frozen=True)
class Totals:
    replica: str
    setup: setup.Setup | None
    now_ms: int  # Redis's clock, which also stamped `heard_ms`.
    digest: str
    outcomes: dict[str, int]
    gauges: dict[str, int]
    audit_bytes: int
    quarantined: int
    open_cascades: int
    holes: list[Hole]
    positions: dict[Partition, Position]
    heard_ms: dict[Partition, int]


def load(connection: Connection) -> Totals:
    packed_meta, packed_setup, time, totals, quarantined, cascades, found_holes, positions, heard = (
        connection.pipeline(
            [
                ("GET", keys.META),
                ("GET", keys.SETUP),
                ("TIME",),
                ("HGETALL", keys.TOTALS),
                ("XLEN", keys.QUARANTINE),
                ("SCARD", keys.CASCADES),
                ("HGETALL", keys.HOLES),
                ("HGETALL", keys.POSITIONS),
                ("HGETALL", keys.HEARD),
            ],
            atomic=True,
        )
    )
    counts = fields(totals)
    return Totals(
        replica=meta.parse(connection, packed_meta).replica,
        setup=setup.parse(packed_setup),
        now_ms=int(time[0]) * 1000 + int(time[1]) // 1000,
        digest=counts.get(b"digest", bytes(DIGEST_BYTES)).hex(),
        outcomes={name: int(counts.get(b"outcome:" + name.encode(), 0)) for name in OUTCOMES},
        gauges={name: int(counts.get(b"gauge:" + name.encode(), 0)) for name in GAUGES},
        audit_bytes=int(counts.get(b"audit_bytes", 0)),
        quarantined=quarantined,
        open_cascades=cascades,
        holes=holes.parse(found_holes),
        positions={
            Partition.parse(field.decode()): POSITION.decode(packed)
            for field, packed in fields(positions).items()
        },
        heard_ms={Partition.parse(field.decode()): int(at) for field, at in fields(heard).items()},
    )

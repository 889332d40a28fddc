"""Measures the worker against its targets. Exits 1 if one is missed. Needs Linux, for /proc."""

import argparse
import sys

from materializer.sandbox.redis_server import RedisServer
from materializer.store.client.connection import Connection
from scripts.bench import consumers, harness
from scripts.bench.applying import cascade, fork, history, takeover
from scripts.bench.client import client
from scripts.bench.collecting import collection, memory
from scripts.bench.comparing import WORKLOADS, indexing, peers, scale
from scripts.bench.http_api import http
from scripts.bench.sharding import forgets, shards
from scripts.bench.summary import summary
from tests.support.services import KafkaBroker


def main():
    parts = {
        part.__name__: part
        for part in (
            peers,
            indexing,
            scale,
            shards,
            forgets,
            history,
            fork,
            cascade,
            takeover,
            memory,
            collection,
            client,
            http,
            summary,
        )
    }
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--seconds", type=float, default=4, help="the length of each run, in `http`")
    parser.add_argument("--consumer", action="append", choices=consumers.NAMES, help="only these, in `peers`")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="only these, in `peers`")
    parser.add_argument("--shards", type=int, action="append", help="in `shards`; by default 1, 4 and 16")
    parser.add_argument("--workers", type=int, action="append", help="in `shards`; by default 1 and 2")
    parser.add_argument("--events", type=int, default=100_000, help="of each run, in `shards` and `forgets`")
    parser.add_argument("--before", metavar="COMMIT", help="compare one shard with this commit, in `shards`")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part is called {min(unknown)}")
    met = []
    with KafkaBroker(java_options=()) as kafka, RedisServer() as redis, Connection(redis.url) as connection:
        print(f"{harness.machine()}, Redis {connection.info()['redis_version']}")
        for name in options.parts or parts:
            print(f"\n{name}: {parts[name].__doc__}", flush=True)
            met += parts[name](kafka, redis.url, options)
    sys.exit(0 if all(met) else 1)


main()

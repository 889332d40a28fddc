"""Runs one consumer as a process over a topic, and measures it from outside."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from materializer.core.events import parse_event
from materializer.log import framing
from materializer.log.producer import Sender
from materializer.store import keys
from materializer.store.connection import Connection, fields

PATIENCE_S = 600


@dataclass
class Run:
    events_per_s: float
    peak_mb: float
    redis_cpu_us: float  # For each event.
    redis_mb: float


def publish(kafka, topic, events):
    sender = Sender(kafka.address, topic)
    for event in map(parse_event, events):
        sender.send(framing.key_of(event), framing.encode(event))
    sender.flush()
    return sender.delivered


@contextmanager
def consumer(name, kafka, topic, url, replica=None):
    if name == "materializer":
        replica = replica or uuid.uuid4().hex
        command = [
            "-m",
            "materializer",
            "run",
            "--replica",
            replica,
            "--member",
            replica,
            "--log-level",
            "error",
        ]
        command += ["--kafka", kafka.address, "--topic", topic, "--redis", url]
    else:
        command = [Path(__file__).with_name("baselines.py"), name, kafka.address, topic, url]
    with subprocess.Popen([sys.executable, *command]) as process:
        try:
            yield process
        finally:
            process.kill()


def progress(connection):
    done, totals = connection.pipeline([("GET", "done"), ("HGETALL", keys.TOTALS)])
    return int(done or 0) + sum(int(n) for name, n in fields(totals).items() if name.startswith(b"outcome:"))


def wait_until(is_reached, process):
    deadline = time.monotonic() + PATIENCE_S
    while not is_reached():
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit("the consumer ended, or got stuck, before it had finished")
        time.sleep(0.01)
    return time.monotonic()


def is_settled(connection, count):
    return progress(connection) == count and not connection.call("SCARD", keys.CASCADES)


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def drain(name, kafka, topic, url, count):
    """Time a backlog, from the first commit seen to the last, so that start-up is left out."""
    with Connection(url) as connection:
        connection.call("FLUSHALL")
        with consumer(name, kafka, topic, url) as process:
            started = wait_until(lambda: progress(connection), process)
            head_start, cpu = progress(connection), _redis_cpu_s(connection)
            seconds = wait_until(lambda: is_settled(connection, count), process) - started
            return Run(
                events_per_s=(count - head_start) / seconds,
                peak_mb=peak_mb(process),
                redis_cpu_us=(_redis_cpu_s(connection) - cpu) * 1e6 / (count - head_start),
                redis_mb=connection.info()["used_memory"] / 1e6,
            )


def _redis_cpu_s(connection):
    info = connection.info()
    return info["used_cpu_sys"] + info["used_cpu_user"]


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "a CPU")
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Python {sys.version.split()[0]}"


def target(what, is_met):
    print(f"  {'met   ' if is_met else 'MISSED'}  {what}")
    return is_met

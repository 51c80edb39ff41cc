"""How much the bus carries."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgpack

from benchmarks import raw, swarm
from benchmarks.harness import Row, from_afar, live_bus, medians, process, timed
from benchmarks.history import random_batches

RECORDS = 500_000
MEGABYTES = 400


def metrics_throughput() -> Iterator[Row]:
    ours, bare = _seconds_to_publish(list(swarm.batches(RECORDS)), RECORDS)
    work, baseline = "Metrics journalled and published", "Raw unpack, insert and publish"
    yield Row(work, RECORDS / ours, baseline, RECORDS / bare, "0.6x or more", bare / ours >= 0.6, unit="records/s")


def values_throughput() -> Iterator[Row]:
    records = RECORDS // 2
    ours, bare = (10 * records / each for each in _seconds_to_publish(list(random_batches(records)), records))
    work, baseline = "Values kept and published, 10 to a record", "Raw unpack, insert and publish"
    yield Row(work, ours, baseline, bare, "1 million a second", ours >= 1e6, unit="values/s")


def _seconds_to_publish(batches: list[bytes], records: int) -> list[float]:
    with live_bus() as (directory, _), raw.client_of(directory, "journal") as bare_subscriber:
        [worker], subscriber, cursor = swarm.join(directory, 1), swarm.Peer(directory / "bus.json"), 0
        bare_worker = raw.dealer(directory, b"worker")

        def next_page() -> list[bytes]:
            nonlocal cursor
            subscriber.send("read", after=cursor, kinds=["records"], follow=True)
            page = subscriber.answer()
            cursor = page["cursor"]
            return [event["rows"] for event in page["events"]]

        return medians(
            [
                lambda: _until_all_are_read(lambda: worker.deliver(batches), next_page, records),
                lambda: _until_all_are_read(
                    lambda: raw.stream(bare_worker, batches, 64), lambda: [bare_subscriber.recv()], records
                ),
            ],
            rounds=3,
        )


def _until_all_are_read(send: Callable[[], None], receive: Callable[[], list[bytes]], records: int) -> float:
    def read() -> None:
        steps: list[int] = []
        while len(steps) < records:
            steps += [row[0] for rows in receive() for row in msgpack.unpackb(rows)]
        assert steps == list(range(1, records + 1))

    sender = threading.Thread(target=send)
    sender.start()
    seconds = timed(read)
    sender.join()
    return seconds


def weights_throughput() -> Iterator[Row]:
    yield _weights_row(
        f"Weights from trainer to evaluator, {MEGABYTES} MB, with a bus directory in common", lambda path: path
    )
    yield _weights_row("The same over sockets", from_afar)


def _weights_row(work: str, way_in: Callable[[Path], Path]) -> Row:
    size = MEGABYTES * 10**6
    content = memoryview(bytearray(b"w") * size)
    with (
        live_bus() as (directory, bus),
        process("-m", "benchmarks.trainer", str(way_in(directory)), "site", str(MEGABYTES)),
        process("-m", "benchmarks.trainer", str(way_in(directory)), "evaluator", str(MEGABYTES), "evaluator"),
        raw.client_of(directory, "relay", "receiver") as client,
    ):
        bus.wait("trainer", state="interrupted")
        bus.wait("evaluator", state="waiting")
        scores = bus.metrics("evaluator", follow=True)

        def ours() -> None:
            [stepped] = bus.step("trainer")
            assert next(scores).step == stepped.step

        def bare() -> None:
            chunks = (content[start : start + raw.CHUNK_BYTES] for start in range(0, size, raw.CHUNK_BYTES))
            raw.stream(client, chunks, raw.WINDOW)

        seconds, floor = medians([lambda: timed(ours), lambda: timed(bare)], rounds=5)
    baseline = "Raw CURVE stream through a relay"
    return Row(work, size / seconds, baseline, size / floor, "0.9x or more", floor / seconds >= 0.9, unit="bytes/s")

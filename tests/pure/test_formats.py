import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from busrun.coordinator.transfer_budget import ROOM_BYTES, TransferBudget
from busrun.files import syncing
from busrun.protocol import codec
from busrun.protocol.errors import Malformed
from busrun.protocol.messages import CHUNK_BYTES, Command, Put, Records, Reply
from busrun.protocol.records import Mark, pack_rows
from busrun.state.weights import pack_weights, unpack_weights
from busrun.transport.bulk import _chunks, download, upload
from busrun.transport.pace import Pace
from busrun.transport.sockets import SILENCE_MS
from busrun.worker.link.averages import Averages
from busrun.worker.link.outbox import WINDOW, Outbox

edits = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4)


def edited(content, changes):
    content = bytearray(content)
    for position, value in changes:
        content[position % len(content)] = value
    return content


@given(edits)
def test_a_damaged_message_is_decoded_or_refused(changes):
    frame = codec.encode(Command(id="a", name="set", target=["a*"], args={"values": {"lr": 0.5}}))[0]
    with contextlib.suppress(codec.Undecodable):
        assert codec.decode_request(bytes(edited(frame, changes))).type == "command"


@given(edits)
def test_damaged_weights_are_read_or_refused(changes):
    blob = b"".join(pack_weights({"a": torch.ones(2, 3), "extra": {"pair": (1, b"x")}}))
    with contextlib.suppress(Malformed):
        assert isinstance(unpack_weights(edited(blob, changes)), dict)


def test_extra_state_and_sparse_tensors_keep_their_form():
    extra = {"pair": (1, "a"), 7: [None, b"raw"]}
    sparse = torch.eye(3).to_sparse()
    back = unpack_weights(bytearray(b"".join(pack_weights({"_extra_state": extra, "sparse": sparse}))))
    assert back["_extra_state"] == extra
    assert (back["sparse"].layout, back["sparse"].to_dense().tolist()) == (sparse.layout, torch.eye(3).tolist())


@given(st.lists(st.sampled_from([0, 1, 1000, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1]), max_size=6))
def test_chunks_are_full_and_lose_nothing(sizes):
    pieces = [bytes([index]) * size for index, size in enumerate(sizes)]
    chunks = list(_chunks(map(memoryview, pieces), lambda: CHUNK_BYTES))
    assert b"".join(chunks) == b"".join(pieces)
    assert {len(chunk) for chunk in chunks[:-1]} <= {CHUNK_BYTES}


@given(st.lists(st.tuples(st.booleans(), st.sampled_from("ab"), st.integers(-9, 9), st.booleans())))
def test_averages_do_not_depend_on_when_rows_are_taken(logs):
    averages, step, rows, logged = Averages(), 0, [], {}
    for next_step, key, value, take in logs:
        step += next_step
        averages.add(step, 0.0, {key: float(value)}, all_floats=True)
        logged.setdefault((step, key), []).append(value)
        rows += averages.take_rows() if take else []
    latest = {(step, key): value for step, _, values in rows + averages.take_rows() for key, value in values.items()}
    assert latest == {key: sum(values) / len(values) for key, values in logged.items()}


def test_the_outbox_keeps_order_across_a_break_and_counts_what_it_drops():
    outbox, rows = Outbox(most_bytes=200_000), pack_rows([(1, 0.0, {"a": 1.0})] * 3)
    batches = [Records(mark=Mark("b", number), basis=None, rows=rows) for number in range(500)]
    for batch in batches[:100]:
        outbox.add(batch)
    assert outbox.take_sendable() == batches[:WINDOW]
    outbox.settle(batches[0].id)
    outbox.start_over()
    assert outbox.undelivered() == batches[1:100]
    for batch in batches[100:]:
        outbox.add(batch)
    outbox.drop_excess()
    kept = len(outbox.undelivered())
    assert 100 < kept < 200
    assert (outbox.undelivered(), outbox.dropped_records) == (batches[-kept:], 3 * (499 - kept))


def test_a_flush_in_the_background_that_fails_is_raised(tmp_path):
    with pytest.raises(FileNotFoundError), syncing(tmp_path / "absent"):
        pass


@pytest.mark.parametrize("round_trip", [0, 0.15, 0.6])
@pytest.mark.parametrize("bytes_per_second", [30_000, 150_000, 900_000, 10**7, 10**9])
def test_chunks_leave_room_for_heartbeats_and_are_full_on_a_fast_line(monkeypatch, bytes_per_second, round_trip):
    content, stored, sizes = random.Random(0).randbytes(6 * CHUNK_BYTES + 5), bytearray(), []
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("busrun.transport.pace.time", clock)

    def ask_many(requests, window):
        for each in requests:
            stored.extend(each.data if isinstance(each, Put) else b"")
            chunk = each.data if isinstance(each, Put) else bytes(stored[each.offset :][: each.size])
            sizes.append(len(chunk))
            clock.now += max(len(chunk) / bytes_per_second, round_trip / window())
            yield each, Reply(data=chunk, allowance=ROOM_BYTES)

    line = SimpleNamespace(bus=SimpleNamespace(directory=None), ask_many=ask_many)
    assert download(line, upload(line, [memoryview(content)])) == content
    assert max(sizes) / bytes_per_second < SILENCE_MS / 1000
    # A long round trip takes longer to show that the line is fast.
    full = 0 if bytes_per_second < 10**7 else 8 if round_trip > 0.5 else 10
    assert sizes.count(CHUNK_BYTES) == full


@pytest.mark.parametrize("count", [1, 2, 6, 20, 128])
def test_transfers_together_keep_within_the_coordinators_room(count):
    budget, paces = TransferBudget(), {b"%d" % index: Pace() for index in range(count)}

    def on_their_way():
        return sum(each.window() * each.chunk_bytes() for each in paces.values())

    assert on_their_way() <= ROOM_BYTES
    for route, pace in 2 * list(paces.items()):
        pace.note(10**9, budget.grant(route, now=0.0))
    assert ROOM_BYTES / 2 <= on_their_way() <= ROOM_BYTES
    assert budget.grant(b"later", now=60.0) == ROOM_BYTES

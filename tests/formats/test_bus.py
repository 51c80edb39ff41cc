"""A stored journal, and stored keys and invitations."""

import json
from pathlib import Path

import pytest

import busrun
from tests.formats import jobs
from tests.formats.reading import GUESTS, VIEWS, exact_records, printed, states, there
from tests.support import PATIENCE, cli


def assert_shows(lines, recorded):
    """A later release may add fields."""
    assert [{key: line[key] for key in old} for line, old in zip(lines, recorded, strict=True)] == recorded


@pytest.mark.parametrize("is_served", [False, True], ids=["no coordinator", "coordinator"])
def test_a_journal_shows_what_it_showed_its_release(stored, processes, is_served):
    recorded = stored.copy("journal")
    assert [each["step"] for each in recorded["history"]] == list(range(1, 9))
    assert [each["step"] for each in recorded["abandoned"]] == [8, 8, 9, 9, 10, 11]
    assert {"abort", "set", "terminate"} <= {each["command"] for each in recorded["commands"]}
    if is_served:
        stored.serve()
        last = recorded["states"][-1]
        assert_shows(printed(stored.bus, "status"), [{key: last[key] for key in last.keys() - {"time", "kind"}}])
    for view, words in VIEWS.items():
        assert_shows(printed(stored.bus, *words), recorded[view])
    assert_shows(states(processes, stored.bus, "terminated"), recorded["states"])


def test_a_journal_takes_a_new_branch_and_keeps_its_abandoned_ones(stored, ranks):
    recorded, bus = stored.copy("journal"), stored.serve()
    assert jobs.start(ranks, "loop", bus=stored.bus, resume="always").results() == recorded["results"]
    history = printed(stored.bus, "history")
    assert_shows(history[:8], recorded["history"])
    assert exact_records(bus) == recorded["records"]
    assert_shows(printed(stored.bus, "history", "--abandoned"), recorded["abandoned"])


def readdressed(stored, file):
    """The port is all that changes: the one that was recorded may be taken."""
    address = json.loads((stored.bus / "bus.json").read_text())["address"]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"address": address}))
    return file.absolute()


def test_stored_invitations_are_admitted_with_their_roles(stored, ranks):
    stored.copy("keys")
    bus = stored.serve()
    files = {role: readdressed(stored, Path("invitations", f"{name}.json")) for name, role in GUESTS.items()}
    site = jobs.start(ranks, "loop", bus=files["worker"], start_interrupted=True)
    there(bus, site, "site", "interrupted")
    assert bus.status("site")[0].role == "trainer"

    with busrun.connect(files["operator"], timeout=PATIENCE) as operator:
        assert operator.step("site", 2)[0].step == 2
        assert list(operator.weights("site")) == ["weight"]
    assert [each["by"] for each in printed(stored.bus, "commands") if each["command"] == "step"] == ["ops"]
    for role in ("viewer", "worker"):
        with busrun.connect(files[role], timeout=PATIENCE) as guest:
            assert [each.step for each in guest.metrics("site")] == [1, 2]
            with pytest.raises(busrun.BusrunError, match=f"the invitation of the {role}"):
                guest.resume("site")
    assert "wrong key" in cli("status", "--bus", readdressed(stored, Path("invitations/revoked.json"))).stderr


@pytest.mark.parametrize("left_out", [(), ("name", "role")], ids=["whole", "from before invitations"])
def test_a_copy_of_a_stored_connection_file_is_the_owners(stored, left_out):
    stored.copy("keys")
    fields, copy = json.loads((stored.bus / "bus.json").read_text()), Path("copy.json")
    copy.write_text(json.dumps({key: value for key, value in fields.items() if key not in left_out}))
    stored.serve()
    with busrun.connect(readdressed(stored, copy), timeout=PATIENCE) as bus:
        assert bus.status() == []
        # It may give commands, so it is the name that is refused.
        with pytest.raises(busrun.BusrunError, match="nobody") as refusal:
            bus.resume("nobody")
        assert "invitation" not in str(refusal.value)

"""What a release has stored keeps opening. tests/formats/N is never written again: a new format gets a new folder.

Each is scripts/trainer.py after a checkpoint at step 14, `set weight=2` at step 16, and a kill.
"""

import json
import shutil

import pytest

import busrun
from tests.support import ROOT, LiveBus, cli, json_lines


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_stored_bus_directory_is_read_and_its_run_continues(processes, tmp_path, version):
    path = shutil.copytree(ROOT / "tests" / "formats" / version, tmp_path / "stored")
    stored = json_lines(cli("history", "--json", "--bus", path).stdout)
    assert [each["step"] for each in stored] == list(range(1, 17))

    live = LiveBus(processes, path)
    assert "continuing from step 14 (epoch 1, batch 4)" in live.trainer().ends()
    records = live.client.metrics()
    assert [each.step for each in records] == list(range(1, 31))
    # Not bit for bit, since another processor may round differently.
    assert [each.values for each in records[:16]] == [pytest.approx(each["values"], rel=1e-4) for each in stored]
    assert live.client.status()[0].params["weight"] == 2.0
    live.client.close()


def test_a_connection_file_of_format_1_connects(live, tmp_path):
    present = json.loads((live.path / "bus.json").read_text())
    fields = {key: present[key] for key in ("address", "server_key", "public_key", "secret_key")}
    (tmp_path / "stored.json").write_text(json.dumps({"format": 1, "protocol": 1, **fields}))
    with busrun.connect(tmp_path / "stored.json") as bus:
        assert bus.status() == []

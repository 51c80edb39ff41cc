"""What follows from a command's declaration."""

import inspect
import runpy
from typing import Annotated
from unittest import mock

import pytest
from click.testing import CliRunner

from busrun import Bus
from busrun.cli.declared import command_for
from busrun.client.methods import with_plain_commands
from busrun.protocol.arguments import Arguments
from busrun.protocol.declaration import Option, Spec
from busrun.protocol.snapshot import Count
from tests.support import ROOT


class Tag(Arguments):
    spec = Spec("tag", help="Tag a step.", example="trainer good")
    label: str
    at_step: Annotated[Count | None, Option("Not the present one.", metavar="N")] = None


@pytest.fixture
def client():
    class Client:
        _command = mock.Mock(return_value=[])

    with mock.patch("busrun.client.methods.PLAIN", [Tag]):
        return with_plain_commands(Client)()


def test_a_declaration_makes_a_method(client):
    client.tag("trainer", "good", 3, timeout=1)
    client._command.assert_called_once_with("tag", "trainer", 1, label="good", at_step=3)
    assert "label: str, at_step: int | None = None, *, timeout" in str(inspect.signature(client.tag))
    assert client.tag.__doc__ == "Tag a step."
    with pytest.raises(TypeError, match=r"Client\.tag\(\) missing .*'label'"):
        client.tag("trainer")


def test_a_declaration_makes_a_command_line(client):
    def run(*words):
        return CliRunner().invoke(command_for(Tag), words)

    with mock.patch("busrun.cli.common.open_bus") as open_bus:
        open_bus.return_value.__enter__.return_value = client
        assert [run(*each.split()).exit_code for each in ("a", "a b --at-step -1", "a b --at-step 3")] == [2, 2, 0]
    client._command.assert_called_once_with("tag", "a", None, label="b", at_step=3)
    assert all(each in run("--help").output for each in ("TARGET LABEL", "--at-step N", "busrun tag trainer good"))


def test_force_is_never_given_by_position():
    with pytest.raises(TypeError):
        Bus.terminate(None, "trainer", True, True)


def test_type_checkers_see_the_declared_methods():
    script = runpy.run_path(ROOT / "bin" / "write_stubs.py")
    assert script["PATH"].read_text() == script["stubs"](), "run `python bin/write_stubs.py`"

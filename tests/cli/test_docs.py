"""The manual's examples run, and its tables keep up with the code."""

import inspect
import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
from safetensors.torch import load_file

import busrun
import busrun.federation
from busrun.cli.main import main
from busrun.launch.config import FederationConfig, WorkerConfig
from busrun.protocol import arguments, messages
from busrun.protocol.inputs import keys_of
from busrun.protocol.settings import EarlyStopping
from busrun.worker.attach import KEYWORDS
from tests import nursery
from tests.found.harness import run_script
from tests.support import PAGES, PATIENCE, ROOT, cli, json_lines, write_examples


@pytest.fixture(autouse=True)
def _examples(tmp_path):
    write_examples(tmp_path)


def test_the_loop_runs_with_plain_python(processes):
    assert processes.start("train.py", imported=nursery.WITH_OPTIMIZERS).ends().endswith("\ncompleted\n")
    processes.start("with_params.py", imported=nursery.WITH_OPTIMIZERS).ends()


def test_the_tutorial_and_the_way_out_of_a_divergence(processes):
    pages = "".join(page.read_text() for page in PAGES)
    [shown] = re.findall(r"<!-- adopted: mine.py -->\n```diff\n(.*?)```", pages, re.DOTALL)
    diff = cli("adopt", "mine.py", "--write").stdout
    assert re.findall(r"(?m)^[-+](?![-+]{2}).*", diff) == shown.splitlines()
    script = processes.start("mine.py", imported=nursery.WITH_OPTIMIZERS)
    script.says("runs/mine")
    assert cli("wait", "trainer", "--step", 1, "--bus", "runs/mine", "--timeout", PATIENCE).returncode == 0
    for name in ("diverging", "steering"):
        [session] = re.findall(rf"<!-- session: {name} -->\n```sh\n(.*?)```", pages, re.DOTALL)
        for line in session.splitlines():
            assert (done := cli(*shlex.split(line, comments=True)[1:])).returncode == 0, done.stderr
    assert done.stdout.startswith("worker,rank,step,time,") and float(script.ends().splitlines()[-1])
    verdict = cli("verify", "mine.py").stdout
    assert "The runs match" in verdict and "the script computes the same" in verdict


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_quick_start_is_ruined_and_brought_back_to_the_score_of_an_unharmed_one(processes):
    def scores(bus):
        return {
            each["step"]: each["values"]
            for each in json_lines(cli("history", "evaluator", "--json", "--bus", bus).stdout)
        }

    config = ROOT / "configs" / "quickstart.toml"
    assert processes.busrun("run", config, "--name", "unharmed").wait(400) == 0
    run = processes.busrun("run", config)
    run.says("trainer: running")
    [session] = re.findall(
        r"<!-- session: ruining -->\n```sh\n(.*?)```", "".join(x.read_text() for x in PAGES), re.DOTALL
    )
    for line in session.splitlines():
        if line.startswith("busrun rollback"):
            ruined = max(scores("runs/quickstart").items())
        assert processes.busrun(*shlex.split(line, comments=True)[1:]).wait(400) == 0
    assert run.wait(400) == 0 and ruined[1]["bits_per_byte"] > ruined[1]["bigram"]
    print("ruined:", ruined, "mended:", mended := max(scores("runs/quickstart").items()))
    assert mended == max(scores("runs/unharmed").items())


def test_the_classes_stop_early(processes):
    assert "\nterminated {'loss': " in processes.start("classes.py", imported=nursery.WITH_OPTIMIZERS).ends()


@pytest.mark.long
def test_the_classes_resume_exactly():
    assert "The runs match" in cli("verify", "classes.py").stdout


def test_the_config_is_steered_by_the_control_script_and_the_bare_client(processes):
    run = processes.busrun("run", "config.toml", "--set", "workers.trainer.start_interrupted=true")
    run.says("trainer: interrupted")
    assert processes.start("client.py", "runs/config").ends().startswith("applied 2\ntrainer 1 {'loss': ")
    assert "\n7 {'loss': " in processes.start("steer.py").ends()
    run.ends()
    score = json_lines(cli("history", "evaluator", "--json").stdout)[-1]
    assert (score["step"], score["values"]["accuracy"] > 0.9) == (160, True)


@pytest.mark.long
def test_the_federated_config_runs_with_a_strategy_of_ones_own(processes):
    processes.busrun("run", "federated.toml", "--set", "federation.strategy=median:Median").ends()
    records = json_lines(cli("history", "--json").stdout)
    assert [each["values"]["samples"] for each in records if each["worker"] == "federation"] == [640] * 5
    assert len({each["values"]["loss"] for each in records if each["step"] == 50}) == 2
    assert load_file("runs/federated/federation.safetensors")["weight"][1].sum() > 4


def test_the_readmes_diff_makes_a_worker():
    source = "cross_entropy = nn.functional.mse_loss\n" + Path("adopted.py").read_text()
    assert run_script(source + "result = busrun.current().outcome, busrun.current().step")[1] == ["'completed'", "30"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_options_that_are_shown_exist(page):
    for name, rest in re.findall(r"(?m)(?:^|`)busrun ([a-z]+)([^`#|\n]*)(?=[`#|]|(?<=\S)$)", _code_in(page)):
        options = {
            each for parameter in main.commands[name].params for each in parameter.opts + parameter.secondary_opts
        }
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest.partition(" -- ")[0])) <= options | {"--help"}, name


def _code_in(page):
    text = page.read_text()
    return "\n".join([*re.findall(r"```sh\n(.*?)```", text, re.DOTALL), *re.findall(r"`busrun [^`]+`", text)])


def test_cool_down_halves_the_rate_and_then_stops(live, processes):
    trainer = live.trainer(epochs=10**6, step_seconds=0.005)
    live.evaluator()
    script = processes.start(ROOT / "bin" / "cool_down.py", "sample", BUSRUN_BUS=live.path)
    assert script.ends().count("stalled") == 2
    assert "terminated" in trainer.ends()


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_from_outside_the_manual_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path) if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub("[`']", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_public_name_is_documented():
    kinds = get_args(messages.FromClient | messages.FromWorker | messages.FromCoordinator)
    wire = [kind.__struct_config__.tag for kind in kinds]
    wire += [field for kind in (*kinds, *arguments.BY_COMMAND.values()) for field in keys_of(kind)]
    names = {
        "protocol.md": [*wire, *arguments.BY_COMMAND],
        "control.md": [*keys_of(busrun.Snapshot), *(name for name in vars(busrun.Bus) if name[0] != "_")],
        "classes.md": [
            *(name for kind in (busrun.Trainer, busrun.Evaluator) for name in kind._keywords() - KEYWORDS),
            *(name.removeprefix("on_") for name in (*dir(busrun.Trainer), *dir(busrun.Evaluator)) if name[0] != "_"),
        ],
        "scoring.md": keys_of(EarlyStopping),
        "configs.md": keys_of(WorkerConfig),
        "federation.md": [*keys_of(FederationConfig), *busrun.federation.__all__],
    }
    assert set(re.findall(r"(?m)^ {4}(\w+):", inspect.getdoc(busrun.attach))) == {*KEYWORDS, "state", "role"}
    for page, expected in names.items():
        code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))
        assert set(expected) - set(re.findall(r"\w+", code)) == set(), page

"""A federation's arithmetic and its rules."""

import itertools
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import busrun
from busrun.federation import FedAdam, FedAvg, FedAvgM, Strategy, Update, average
from busrun.federation.accounts import read_account, samples_of
from busrun.federation.asking import Asking
from busrun.federation.attendance import Attendance, Rules
from busrun.federation.depot import CannotKeep, Depot
from busrun.federation.federator import check_against_target
from busrun.federation.line import Answer
from busrun.federation.model import GlobalModel
from busrun.federation.stored import SLICE, StoredWeights, read_places
from busrun.federation.strategies import choose_strategy
from busrun.protocol.errors import WrongKey, WrongVersion
from busrun.protocol.rounds import parse_plan
from busrun.state.registry import Registry
from busrun.state.weights import pack_weights
from busrun.worker.site.proximal import Proximal
from tests.support import assert_identical


def model_of(weights, parameters=("w",)):
    model = GlobalModel()
    model.adopt(weights, parameters)
    return model


def aggregated(values, samples=None, start=None):
    model = model_of({"w": values[0] if start is None else start})
    counts = samples or [1] * len(values)
    model.aggregate(FedAvg(), [Update(f"s{i:03}", counts[i], {"w": each}) for i, each in enumerate(values)])
    return model.weights["w"]


def stored(path, weights):
    path.write_bytes(b"".join(pack_weights(weights)))
    return StoredWeights(path, read_places(path))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str
)
def test_a_hundred_equal_models_average_to_themselves(dtype):
    value = torch.randn(500, generator=torch.manual_seed(0)).mul(1000).to(dtype)
    assert_identical({"w": aggregated([value] * 100, samples=range(7, 707, 7))}, {"w": value})


def test_integers_and_flags_keep_their_type_and_meaning():
    def mean(*values, **options):
        return aggregated([torch.tensor(each) for each in values], **options)

    assert (mean(7, 7, 7).item(), mean(7, 7, 7).dtype) == (7, torch.int64)
    assert mean(2**62 + 1, 2**62 + 1, samples=[3, 4]).item() == 2**62 + 1
    assert mean(10, 20, samples=[1, 2]).item() == 17
    assert mean([True, False], [True, True], [False, False]).tolist() == [True, False]
    assert mean([True, True], [False, False], start=torch.tensor([True, False])).tolist() == [True, False]


def test_the_order_of_arrival_changes_no_bit_and_a_file_averages_as_memory_does(tmp_path):
    torch.manual_seed(0)
    values = [{"w": torch.randn(SLICE + 5).double() * 10**power} for power in (0, 8, -8)]
    updates = [Update(name, count, each) for name, count, each in zip("abc", (3, 5, 7), values, strict=True)]
    on_disk = [Update(each.site, each.samples, stored(tmp_path / each.site, each.weights)) for each in updates]
    expected = average(updates, "w")
    torch.testing.assert_close(expected, sum(each.samples * each.weights["w"] for each in updates) / 15)
    for order in itertools.permutations(on_disk):
        assert torch.equal(average(order, "w"), expected)


@pytest.mark.parametrize(
    ("strategy", "make_optimizer"),
    [
        (FedAvgM(0.7, 0.9, nesterov=True), lambda w: torch.optim.SGD(w, 0.7, momentum=0.9, nesterov=True)),
        (FedAdam(0.1), lambda w: torch.optim.Adam(w, 0.1, betas=(0.9, 0.99), eps=1e-3)),
    ],
)
def test_a_server_optimizer_steps_a_tied_parameter_once_and_leaves_buffers_alone(strategy, make_optimizer):
    plain = torch.randn(5, generator=torch.manual_seed(0))
    model = model_of({"w": plain, "tied": plain, "buffer": torch.zeros(5)}, parameters=("w", "tied"))
    optimizer = make_optimizer([plain])
    for _ in range(3):
        local = torch.randn(5)
        plain.grad = plain - local
        optimizer.step()
        model.aggregate(strategy, [Update("a", 1, dict.fromkeys(model.weights, local))])
        assert_identical(model.weights, {"w": plain, "tied": plain, "buffer": local})


def test_small_server_steps_add_up_in_bf16():
    model, strategy = model_of({"w": torch.ones(1, dtype=torch.bfloat16)}), FedAvgM(lr=0.001, momentum=0)
    for _ in range(100):
        model.aggregate(strategy, [Update("a", 1, {"w": torch.full((1,), 2.0, dtype=torch.bfloat16)})])
    assert model.weights["w"].item() == pytest.approx(2 - 0.999**100, abs=0.01)


MASK = torch.tensor([0, -torch.inf])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"w": torch.ones(2, dtype=torch.float32)}, None),
        ({"w": torch.tensor([1, torch.nan])}, "its w has NaN"),
        ({"w": torch.tensor([1, 1e9])}, "its w has NaN or an infinity"),
        ({"mask": MASK.flip(0)}, "its mask has NaN or an infinity"),
        ({"w": torch.ones(3)}, "the shape [3], not [2]"),
        ({"w": torch.ones(2, dtype=torch.int64)}, "torch.int64"),
        ({"w": None, "v": torch.ones(2)}, "lacks w and has the unknown v"),
    ],
)
def test_an_update_that_does_not_fit_has_its_cause_named(tmp_path, change, cause):
    weights = {"w": torch.ones(2, dtype=torch.float16), "mask": MASK}
    update = {key: each for key, each in (weights | change).items() if each is not None}
    found = model_of(weights).misfit(stored(tmp_path / "update", update))
    assert found is None if cause is None else cause in found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"number": 2}, "update for round 2"),
        ({"steps": 11}, "claims 11 steps"),
        ({"samples": 0}, "claims 0 samples"),
        ({"samples": -5}, "claims -5 samples"),
        ({"samples": 1.5}, "malformed"),
        ({"samples": None}, "cannot be counted"),
    ],
)
def test_an_impossible_account_is_refused(change, cause):
    plan = parse_plan({"rounds": 5, "steps": 10})
    with pytest.raises(busrun.BusrunError, match=cause):
        samples_of("a", read_account({"number": 3, "steps": 10, "samples": 40} | change, 3, plan), plan)


@pytest.mark.parametrize(
    ("result", "cause"),
    [(None, "must return a dict"), ({"v": 1}, "not among w"), ({"w": torch.ones(3)}, "shape"), ({"w": MASK}, "NaN")],
)
def test_a_wrong_result_of_a_strategy_is_named(result, cause):
    class Own(Strategy):
        def aggregate(self, parameters, updates):
            return result

    with pytest.raises(busrun.BusrunError, match=cause):
        model_of({"w": torch.ones(2)}).aggregate(Own(), [Update("a", 1, {"w": torch.ones(2)})])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 1, "epochs": 1}, "either in steps or in epochs"),
        ({"steps": 1, "min_site": 2}, "min_sites"),
        ({"steps": 1, "deadline": "soon"}, "deadline"),
        ({"steps": 1, "strategy": "fedprx"}, "fedprox"),
        ({"steps": 1, "strategy": "fedprox", "settings": {"nu": 1}}, "mu"),
        ({"steps": 1, "strategy": "fedadam", "settings": {"lr": -1}}, "learning rate"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(busrun.BusrunError, match=cause):
        plan = parse_plan({"rounds": 1, **options})
        choose_strategy(plan.strategy, plan.settings)


@given(st.data(), st.integers(1, 4), st.floats(0.1, 1), st.sampled_from([None, 3.0]))
def test_a_round_never_closes_below_its_minimum_or_early_and_never_waits_in_silence(data, minimum, share, deadline):
    sites = dict.fromkeys("abcd", "here")
    attendance, asked = Attendance(Rules(share, minimum, deadline), 1, sites), set()
    for seconds in range(12):
        asked.update(attendance.to_ask(sites, seconds))
        verdict = attendance.verdict(sites, seconds)
        if verdict.kind == "close":
            assert len(attendance.counted) >= minimum
            assert not verdict.awaited or seconds >= deadline
        if verdict.kind != "wait":
            return
        assert verdict.awaited or verdict.shortfall
        site, event = data.draw(st.sampled_from("abcd")), data.draw(st.sampled_from(["count", "bad", "gone", "here"]))
        if event in ("gone", "here"):
            sites[site] = event
        elif site in asked:
            asked.remove(site)
            attendance.count(site) if event == "count" else attendance.leave_out(site, "NaN")


@pytest.mark.parametrize("by_keyword", [False, True])
def test_fedprox_pulls_also_where_a_closure_makes_the_gradients(by_keyword):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    Proximal(Registry({"model": model, "optimizer": optimizer})).pull_to(2.0, {"weight": torch.zeros(1, 1)})

    def closure():
        optimizer.zero_grad()
        model.weight.sum().backward()
        return "the loss"

    assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == "the loss"
    assert model.weight.item() == 1 - 0.25 * (1 + 2.0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"min_sites": 3}, "only a, b can be sites"),
        ({"samples_per_step": {"a": 1, "c": 2}}, "has 'c', which is not the name"),
    ],
)
def test_options_that_the_named_sites_cannot_meet_are_refused(options, complaint):
    plan = parse_plan({"rounds": 1, "steps": 1, **options})
    check_against_target(plan, ["a", "b", "c*"])
    with pytest.raises(busrun.BusrunError, match=complaint):
        check_against_target(plan, ["a", "b", "a"])


def test_a_deadline_in_quotes_is_explained_in_seconds():
    with pytest.raises(busrun.BusrunError, match="'5' is neither a number of seconds"):
        parse_plan({"rounds": 1, "steps": 1, "deadline": "5"})


@pytest.mark.parametrize("kind", [WrongKey, WrongVersion])
def test_a_refused_connection_is_no_fault_of_the_disk_or_of_a_site(kind, tmp_path):
    depot = Depot(Mock(attempt=Mock(side_effect=[kind(), busrun.BusrunError()])), tmp_path / "updates", list)
    for expected in (kind, CannotKeep):
        with pytest.raises(expected):
            depot.global_blob()

    sites, order = {"site": "here"}, Mock()
    line = Mock(seconds=0.0, snapshots={}, sites=lambda: sites)
    line.listen.return_value = [Answer("site", order, [Mock(fate="applied")])]
    asking = Asking(line, Mock(), Mock(), Mock())
    with pytest.raises(kind):
        asking.gather("a round", Attendance(Rules(), 1, sites), lambda _: order, Mock(side_effect=kind()))

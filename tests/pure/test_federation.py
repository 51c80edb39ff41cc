"""A federation's arithmetic and its rules."""

import itertools
import math
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import busrun
from busrun.client.pipeline import Answer
from busrun.federation import FedAdam, FedAvg, FedAvgM, Strategy, Update, average
from busrun.federation.accounts import read_account, samples_of, training_samples
from busrun.federation.asking import Asking
from busrun.federation.federator import check_against_target
from busrun.federation.model import GlobalModel
from busrun.federation.quorum import Quorum, Rules
from busrun.federation.rounds import shortfall_in
from busrun.federation.stored import SLICE, StoredWeights, read_places
from busrun.federation.strategies import choose_strategy
from busrun.federation.update_store import CannotKeep, UpdateStore
from busrun.protocol.errors import WrongKey, WrongVersion
from busrun.protocol.rounds import parse_plan
from busrun.protocol.scores import samples_scored, scores_of_site, weighted_scores
from busrun.state.exchange import ALONE
from busrun.state.registry import Registry
from busrun.state.weights import pack_weights
from busrun.worker.features.site.proximal import Proximal
from busrun.worker.features.site.recovery import SiteRecovery
from busrun.worker.features.spoilt import has_gone_bad, is_spoilt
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
        ({"steps": 1, "strategy": "fedadam", "settings": {"betas": 0.9}}, "FedAdam"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(busrun.BusrunError, match=cause):
        plan = parse_plan({"rounds": 1, **options})
        choose_strategy(plan.strategy, plan.settings)


@given(st.data(), st.integers(1, 4), st.floats(0.1, 1), st.sampled_from([None, 3.0]))
def test_a_round_never_closes_below_its_minimum_or_early_and_never_waits_in_silence(data, minimum, share, deadline):
    sites = dict.fromkeys("abcd", "here")
    quorum, asked = Quorum(Rules(share, minimum, deadline), 1, sites), set()
    for seconds in range(12):
        asked.update(quorum.to_ask(sites, seconds))
        verdict = quorum.verdict(sites, seconds)
        if verdict.kind == "close":
            assert len(quorum.counted) >= minimum
            assert not verdict.awaited or seconds >= deadline
        if verdict.kind != "wait":
            return
        assert verdict.awaited or verdict.shortfall
        site, event = data.draw(st.sampled_from("abcd")), data.draw(st.sampled_from(["count", "bad", "gone", "here"]))
        if event in ("gone", "here"):
            sites[site] = event
        elif site in asked:
            asked.remove(site)
            quorum.count(site) if event == "count" else quorum.leave_out(site, "NaN")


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
    store = UpdateStore(Mock(attempt=Mock(side_effect=[kind(), busrun.BusrunError()])), tmp_path / "updates", list)
    for expected in (kind, CannotKeep):
        with pytest.raises(expected):
            store.global_blob()

    sites, order = {"site": "here"}, Mock()
    pipeline, roster = Mock(), Mock(seconds=0.0, snapshots={}, sites=lambda: sites)
    pipeline.listen.return_value = [], [Answer("site", order, [Mock(fate="applied")])]
    asking = Asking(pipeline, roster, Mock(), Mock(), Mock(), Mock())
    with pytest.raises(kind):
        asking.gather("a round", Quorum(Rules(), 1, sites), lambda _: order, Mock(side_effect=kind()))


def test_each_score_is_weighted_over_the_sites_that_have_it():
    parts = [({"a": 1.0, "b": 0.1, "samples": 10}, 10), ({"a": 0.0, "b": 0.1}, 990), ({"c": 2.0}, 1)]
    assert weighted_scores([*parts, ({"a": math.nan, "d": 1.0}, 0)]) == {"a": 0.01, "b": 0.1, "c": 2.0}


@pytest.mark.parametrize("count", [-1.0, 2.5, math.nan, math.inf, 1e300])
def test_samples_scored_are_a_whole_number(count):
    assert [samples_scored(each) for each in ({}, {"samples": 0.0}, {"samples": 3.0})] == [None, 0, 3]
    with pytest.raises(busrun.BusrunError, match="claims to have scored"):
        scores_of_site([{"samples": 4.0}, {"samples": count}])


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([{"a": 1, "samples": 1}, {"a": 0, "samples": 3}], {"a": 0.25, "samples": 4}),
        ([{"a": 1, "samples": 5}, {"a": 1, "samples": 5}], {"a": 1, "samples": 10}),
        ([{"a": 1}, {"a": 1}], {"a": 1}),
        ([{"a": 1, "samples": 5}, {}], {"a": 1, "samples": 5}),
        ([{"a": math.nan, "samples": 0}, {"a": 1, "samples": 5}], {"a": 1, "samples": 5}),
        ([{"a": 1, "samples": 5}, {"a": 0}], {"a": 0.5}),
        ([{}, {}], {}),
    ],
)
def test_the_scores_of_a_sites_ranks_are_combined(ranks, expected):
    assert scores_of_site(ranks) == expected


def test_a_round_that_was_stored_without_each_sites_samples_gives_them_equal_shares():
    uncounted = {"sites": ["a", "b"], "values": {"samples": 30}}
    assert training_samples(uncounted, "a") == 15
    assert training_samples({**uncounted, "samples": {"a": 10, "b": 20}}, "a") == 10


def test_an_ended_federation_knows_whether_it_ran_out_of_sites():
    shortfall = "round 2 found too few sites left: it needs 1 site(s), and has 0"
    assert shortfall_in(f"{shortfall}\nround 1 left out a: it was aborted") == shortfall
    assert shortfall_in(f"round 1 left out a: {shortfall}") is shortfall_in(None) is None


def test_what_counts_as_spoilt():
    inf, nan, large = (torch.tensor([each, 3e38]) for each in (-math.inf, math.nan, 3e38))
    assert all(map(is_spoilt, (inf, nan.to_sparse(), nan.to(torch.float8_e4m3fn), {"history": [None, nan]}, math.nan)))
    assert not any(map(is_spoilt, (large, large.to_sparse(), torch.arange(3), math.inf, torch.zeros(0))))
    assert has_gone_bad(large, inf) and has_gone_bad(inf, nan)
    assert not (has_gone_bad(inf, inf.flip(0)) or has_gone_bad(nan, nan))


def site_after_a_step(kind=torch.optim.Adam, **others):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].register_buffer("mask", torch.tensor([-math.inf]))
    optimizer = kind(model.parameters())
    recovery = SiteRecovery(Registry({"model": model, "optimizer": optimizer, **others}))
    start = {key: each.clone() for key, each in model[1].state_dict().items()}
    recovery.remember(["1.*"])
    model(torch.randn(4, 2)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer, start, lambda: recovery.recover(ALONE, ["1.*"])


@pytest.mark.parametrize("spoilt", [None, "shared", "private", "buffer", "state", "gradient"])
def test_a_site_loses_only_what_is_spoilt(spoilt):
    model, optimizer, start, recover = site_after_a_step()
    expected, gradient = (
        {key: each.clone() for key, each in model[1].state_dict().items()},
        model[0].weight.grad.clone(),
    )
    places = {
        "shared": model[0].weight,
        "private": model[1].weight,
        "buffer": model[1].running_var,
        "state": optimizer.state[model[0].bias]["exp_avg_sq"],
        "gradient": model[0].bias.grad,
    }
    if spoilt:
        places[spoilt].data.fill_(math.inf)
    recover()
    if spoilt in ("shared", "private"):
        expected = start
    elif spoilt == "buffer":
        expected["running_var"] = start["running_var"]
    assert_identical(model[1].state_dict(), expected)
    assert bool(optimizer.state) == (spoilt in (None, "buffer", "gradient"))
    assert torch.equal(model[0].weight.grad, gradient * (spoilt in (None, "buffer")))


def test_a_scaler_keeps_its_overflows_and_gets_its_scale_back_after_a_divergence():
    for has_diverged in (False, True):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        model, optimizer, _, recover = site_after_a_step(torch.optim.Adagrad, scaler=scaler)
        scaler.scale(torch.ones(()))
        scaler.update(2.0)
        (model[0].bias.data if has_diverged else model[0].bias.grad).fill_(math.inf)
        recover()
        assert (scaler.get_scale(), is_spoilt(model[0].bias.grad)) == ((8.0, False) if has_diverged else (2.0, True))
        assert bool(optimizer.state[model[0].weight]["sum"].any()) != has_diverged

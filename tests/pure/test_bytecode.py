import argparse
import asyncio.base_events
import dis
import inspect
import sys

import pytest

from busrun.found.bytecode import Flow, codes_in, live_names, mentions
from busrun.found.interpreter import asked_iterator, cells_of, is_supported, read_variables, write_variables


def live_at_head(source):
    code = compile(source, "script.py", "exec")
    code = next((each for each in codes_in(code) if each.co_name == "train"), code)
    head = next(each.offset for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    variables, used = live_names(code, head)
    return set(variables or used)


@pytest.mark.parametrize(
    ("source", "live"),
    [
        ("for x in data:\n    loss = f(x)\n    total += loss", {"f", "total"}),
        ("for x in data:\n    loss = x\nkept = loss", {"loss"}),
        ("for x in data:\n    if x:\n        best = x\n    kept = best", {"best"}),
        ("for x in data:\n    g = lambda: rate", {"rate"}),
        ("for x in data:\n    try:\n        a = x()\n    except:\n        b = a", {"a"}),
        ("def train(a, b, c):\n    for x in a:\n        b, c = c, x", {"c"}),
        ("def train(a, b):\n    for x in a:\n        locals()", {"a", "b", "x"}),
    ],
)
def test_a_name_is_live_if_it_can_be_read_before_it_is_written(source, live):
    assert live_at_head(source) == live


@pytest.mark.parametrize(
    ("line", "draws"),
    [
        ("np.random.default_rng()", True),
        ("random.Random(os.urandom(8))", True),
        ("random.seed(time.time())", True),
        ("np.random.default_rng(self.seed)", False),
        ("random.Random(7)", False),
    ],
)
def test_entropy_is_noticed(line, draws):
    assert mentions(compile(f"def f(self): {line}", "script.py", "exec")).draws_entropy == draws


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, inspect])
def test_the_stacks_depth_is_the_same_by_every_way_to_a_loop(module):
    """A wrong one would have busrun read a stale pointer."""
    loops = 0
    for code in codes_in(compile(inspect.getsource(module), "module.py", "exec")):
        flow, instructions = Flow(code), list(dis.get_instructions(code))
        places = {each.offset: place for place, each in enumerate(instructions)}
        assert 0 <= min(flow.depths.values()) <= max(flow.depths.values()) <= code.co_stacksize
        for place, each in enumerate(instructions):
            if each.opname == "JUMP_BACKWARD" and place in flow.depths:
                loops += 1
                assert flow.depths[place] == flow.depths[places[each.argval]]
    assert loops


def test_a_running_frame_is_read_and_written():
    def batches():
        frame = sys._getframe(1)
        write_variables(frame, {"plain": 2})
        cells_of(frame)["shared"].cell_contents = 3
        yield asked_iterator(frame), read_variables(frame, ["plain", "unbound"])

    def train(plain=1, shared=1):
        with open(__file__):  # noqa: PTH123
            for _ in [lambda: shared]:
                for number, (iterator, variables) in enumerate(batches()):
                    yield number, type(iterator), variables, plain, shared

    assert is_supported()
    assert list(train()) == [(0, enumerate, {"plain": 2}, 2, 3)]

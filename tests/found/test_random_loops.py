"""Small loops that are put together at random resume exactly, and go back without a trace."""

import random
import re

import pytest

from tests.found.harness import assert_goes_back, assert_resumes

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")

# How a variable V starts, ways to change it with the number N, and a number that is read from it.
VARIABLES = [
    ("0", ["V += 1", "V = V * 3 % 7 + 1"], "V"),
    ("math.inf", ["V = min(V, N)"], "min(V, 9)"),
    ("None", ["V = N if V is None else None"], "(V or 0)"),
    ("[1.0]", ["V.append(N)", "V = [*V[-2:], N]", "V.reverse()", "random.shuffle(V)"], "V[0]"),
    ("{'a': 1}", ["V[len(V)] = N", "V['a'] = V.pop('a') + N", "V = {**V, (1, len(V)): N}"], "next(iter(V.values()))"),
    ("collections.Counter()", ["V[int(N * 9) % 3] += 1"], "V[0]"),
    (
        "torch.zeros(2)",
        ["V += N", "V = V * 0.5 + N", "V.data[0] = N", "V = torch.cat([V, V[:1] + N])"],
        "V.sum().item()",
    ),
    ("np.ones(3)", ["V *= 0.9", "V = np.roll(V, 1) + N", "V[1:] += N"], "V[1]"),
    ("np.random.default_rng(1)", ["V.random()", "V = np.random.default_rng(int(abs(N) * 99))"], "V.random()"),
    ("Box()", ["V.value += N", "V = Box(V)", "V.inner = V", "V.late = N"], "V.read()"),
    ("nn.Linear(1, 1)", ["V.bias.data += N", "V = copy.deepcopy(V)", "V.eval()"], "V.bias.item() + V.training"),
    ("itertools.count()", ["next(V)", "V = itertools.count(next(V) + 2)"], "next(V)"),
    ("ramp(3)", ["next(V)", "V = ramp(2)"], "next(V)"),
    ("lambda: 1", ["V = lambda last=N: last", "V = functools.partial(lambda a: a, N)"], "V()"),
]
LINES = [
    "x, y in B",
    "i, (x, y) in enumerate(B)",
    "i, (x, y) in zip(itertools.count(1), B)",
    "(x, y), i in zip(B, [3, 1, 2])",
]
HELPERS = """
class Box:
    def __init__(self, inner=None):
        self.value, self.inner = 0.5, inner
    def read(self):
        return self.value + getattr(self, "late", 0) + (self.inner.value if self.inner else 0)
def ramp(top):
    while True:
        for height in range(top):
            yield height
        top += 1
"""


def write_loop(seed):
    rng = random.Random(seed)
    chosen = {f"v{number}": each for number, each in enumerate(rng.sample(VARIABLES, 4))}

    def statements(count, indent, number):
        lines = []
        for name in rng.choices(list(chosen), k=count):
            guard = rng.choice(["", "", "if epoch == 1: ", "if random.random() < 0.5: "])
            change = re.sub(r"\bN\b", number, rng.choice(chosen[name][1])).replace("V", name)
            lines.append(" " * indent + guard + change)
        return lines

    reading = " + ".join(each[2].replace("V", name) for name, each in chosen.items())
    line = rng.choice(LINES).replace("B", "run.batches(loader)")
    lines = [f"{name} = {each[0]}" for name, each in chosen.items()]
    lines += ["i = 0", "with busrun.attach() as run:", "    for epoch in run.epochs(2):"]
    lines += statements(rng.randrange(3), 8, "random.random()")
    lines += [f"        for {line}:", f"            loss = step(x, y, 1 + math.sin(i + {reading}))"]
    lines += statements(rng.randint(1, 4), 12, "loss") + statements(rng.randrange(3), 8, "loss")
    if rng.random() < 0.5:
        return HELPERS + "\n".join([*lines, f"result = {reading}"])
    return HELPERS + "\n    ".join(["def main():", *lines, f"return {reading}"]) + "\nresult = main()"


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds") or 4))


def test_a_restart_is_exact(seed):
    assert_resumes(write_loop(seed), every=2)


def test_an_abort_is_exact(live, seed):
    assert_goes_back(live, write_loop(seed), [(2, 1), (4, 2), (3, 4)])

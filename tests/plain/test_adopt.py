"""`busrun adopt`. Each case is a diff: the script is its old side, and must become its new side."""

import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from busrun.adopting.plan import adopt
from busrun.adopting.sources import read_sources
from busrun.protocol.errors import BusrunError
from tests.support import cli

CASES = {
    "two functions": '''
         """Trains."""
         import torch  # a comment
        +import busrun
         def train(model, loader, optimizer):
             model.train()
        -    for i, (x, y) in enumerate( loader ):  # naïve
        +    for i, (x, y) in busrun.batches(enumerate( loader )):  # naïve
                 loss = model(x)
                 loss.backward()
                 optimizer.step()
        +        busrun.log(loss=loss)
                 print(loss)
         def test(model):
             for x in loader:
                 model(x)
         def main():
             model.train()
        -    for epoch in range(1, args.epochs + 1):
        +    for epoch in busrun.epochs(range(1, args.epochs + 1)):
                 train(model, loader, optimizer)
                 test(model)
         main()
    ''',
    "a generator that a built-in sums, and an accelerator of any name": """
        +import busrun
         a = Accelerator()
         def train():
        -    for x in loader:
        +    for x in busrun.batches(loader):
                 a.backward(loss)
                 optimizer.step()
        +        busrun.log(loss=loss)
                 yield loss
        -for epoch in range(3):
        -    print(sum(train()))
        +for epoch in busrun.epochs(range(3)):
        +    print(sum([each for each in train()]))
    """,
    "a critic and an actor": """
        +import busrun
        -for step in range(9):
        +for step in busrun.steps(range(9)):
             q_loss.backward()
             q_optimizer.step()
        +    busrun.log(q_loss=q_loss)
             if step % 2:
                 actor_loss.backward()
                 actor_optimizer.step()
        +        busrun.log(actor_loss=actor_loss)
    """,
    "while True": """
        +import busrun
        -while True:
        +for _ in busrun.steps():
             for micro in range(4):
                 loss = model(x)
                 scaler.scale(loss).backward()
        +        busrun.log(loss=loss)
             scaler.step(optimizer)
    """,
    "a loss in each branch": """
        +import busrun
        -for step in range(9):
        +for step in busrun.steps(range(9)):
             if step % 3 == 0:
                 d_loss.backward()
                 critic.step()
        +        busrun.log(d_loss=d_loss)
             elif step % 3 == 1:
                 g_loss.backward()
        +        busrun.log(g_loss=g_loss)
             else:
                 penalty.backward()
        +        busrun.log(penalty=penalty)
             optimizer.step()
    """,
    "epochs inside iterations": """
        +import busrun
        -for iteration in range(1, n + 1):
        +for iteration in busrun.steps(range(1, n + 1)):
             for step in range(8):
                 envs.step(action)
             for epoch in range(args.update_epochs):
                 for start in range(0, 8, 4):
                     loss.backward()
                     optimizer.step()
        +            busrun.log(loss=loss)
    """,
    "methods, folds and phases": """
        +import busrun
         class Solver:
             def fit(self):
                 self.o = torch.optim.Adam(p)
        -        for e in tqdm(range(self.epochs)):
        +        for e in busrun.epochs(tqdm(range(self.epochs))):
                     for phase in ["train", "val"]:
        -                for batch in self.data[phase]:
        +                for batch in busrun.batches(self.data[phase]):
                             self.one(batch)
             def one(self, batch):
                 (self.loss / 2).backward(); self.o.step()
        +        busrun.log(loss=self.loss)
         for fold in range(5):
             Solver().fit()
    """,
    "conditions": """
        +import itertools
        +import busrun
        -while epoch < 3:
        +for _pass in busrun.epochs(itertools.count()):
        +    if not epoch < 3:
        +        break
        -    for é, x in[*a] + b: opt.step()
        +    for é, x in busrun.batches([*a] + b): opt.step()
         print(_)
    """,
    "two losses, and an update by hand": """
        +import busrun
        -for batch in loader:
        +for batch in busrun.batches(loader):
             errD.backward()
             errG.backward()
        +    busrun.log(errD=errD, errG=errG)
             del errG
    """,
    "rounds of pruning, and a critic": """
        +import busrun
         for round in range(3):
        -    for ep in range(n):
        +    for ep in busrun.epochs(range(n)):
        -        for i in range(0, n, size):
        +        for i in busrun.batches(range(0, n, size)):
                     for _ in range(5):
                         optimizer.step()
         import busrun
    """,
    "lightning with keywords from elsewhere": """
         import lightning
        +import busrun.adapters.lightning
         trainer = lightning.Trainer(**config)
        +trainer.callbacks.append(busrun.adapters.lightning.Callback())
    """,
    "lightning": """
         import lightning as L
        +import busrun.adapters.lightning
         trainer = L.Trainer(
             max_epochs=3,  # few
        +    callbacks=[busrun.adapters.lightning.Callback()],
         )
         trainer.fit(model)
    """,
    "lightning with callbacks": """
         from pytorch_lightning import Trainer
        +import busrun.adapters.lightning
        -Trainer(callbacks=[stop]).fit(model)
        +Trainer(callbacks=[stop, busrun.adapters.lightning.Callback()]).fit(model)
    """,
    "transformers": """
         from transformers import Trainer
        +import busrun.adapters.transformers
         class Mine(Trainer): pass
         # Now train.
         trainer = Mine(model, callbacks=callbacks)
        +trainer.add_callback(busrun.adapters.transformers.Callback())
         trainer.train(resume_from_checkpoint=own)
    """,
    "more statements on the line": """
        +import busrun
        -for x in loader:
        +for x in busrun.batches(loader):
        -    loss.backward(); del loss
        +    loss.backward(); busrun.log(loss=loss); del loss
             optimizer.step()
    """,
    "a trainer with an annotation, which runs on the same line": """
         from ignite.engine import Engine
        +import busrun.adapters.ignite
        -trainer: Engine = Engine(update); trainer.run(loader)
        +trainer: Engine = Engine(update); busrun.adapters.ignite.attach(trainer); trainer.run(loader)
    """,
    "ignite": """
         from ignite.engine import Engine, create_supervised_trainer
        +import busrun.adapters.ignite
         scheduler = StepLR(opt)
         trainer = create_supervised_trainer(net, opt, loss)
        +busrun.adapters.ignite.attach(trainer)
         evaluator = Engine(score)
    """,
}
TWO = "for x in a:\n    opt.step()\nfor epoch in range(2):\n    for y in b:\n        opt.step()\n"


def sides(name):
    diff = textwrap.dedent(CASES[name]).strip("\n") + "\n"
    return [re.sub(rf"(?m)^(\{other}.*\n|[-+ ])", "", diff) for other in "+-"]


def adopted(content, *places):
    Path("train.py").write_bytes(content)
    return next(iter(adopt(read_sources(Path("train.py")), places).values()), None)


@pytest.mark.parametrize("name", CASES)
def test_the_diff_is_the_smallest_and_a_second_run_changes_nothing(name):
    before, after = sides(name)
    assert adopted(before.encode()).decode() == after
    assert adopted(after.encode()) is None


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("#!/bin/python\n# coding: latin-1\n" + text.replace("    ", "\t").rstrip()).encode("latin-1"),
    ],
)
def test_a_file_stays_as_it_was_saved(save):
    before, after = sides("two functions")
    assert adopted(save(before)) == save(after)


def test_loops_are_followed_into_a_module_beside_the_script():
    Path("engine.py").write_text("def one(data):\n    for x in data:\n        optimizer.step()\n")
    Path("train.py").write_text("import engine\nraise SystemExit(3)\nfor epoch in range(3):\n    engine.one(data)\n")
    Path("train.py").chmod(0o755)
    shown = cli("adopt", "train.py")
    assert "busrun" not in Path("train.py").read_text() and "busrun verify train.py" in shown.stderr
    assert subprocess.run(["git", "apply", "-p0", "--check"], input=shown.stdout, text=True).returncode == 0
    assert cli("adopt", "train.py", "--write").stdout == shown.stdout
    assert "busrun.batches(data)" in Path("engine.py").read_text() and Path("train.py").stat().st_mode & 0o777 == 0o755
    assert "already" in cli("adopt", "train.py", "--write").stderr


def test_it_lists_the_candidates_and_takes_a_line():
    with pytest.raises(BusrunError, match=r"--line 1 +for x in a:\n +--line 4 +for y in b:"):
        adopted(TWO.encode())
    second = adopted(TWO.encode(), (None, 3))
    assert second == adopted(TWO.encode(), (None, 4)) and b"for x in a:" in second and second.count(b"busrun.") == 2
    assert adopted(second, (None, 5)) is None


@pytest.mark.parametrize(
    ("content", "places", "cause"),
    [
        (b"print 'old'\n", [], "line 1"),
        ("x = 1".encode("utf-16"), [], "UTF-16"),
        (b"x = 1\n", [], "has no loop"),
        (b"#" * 3_000_000, [], "too large"),
        (TWO.encode(), [(None, 2)], "no `for` or `while` begins on line 2"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_is_named(content, places, cause):
    with pytest.raises(BusrunError, match=cause):
        adopted(content, *places)

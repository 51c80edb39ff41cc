#!/usr/bin/env python3
"""A control script to copy: lower the learning rate when the evaluator's score stalls, and stop when that fails.

With a run going on, start it from the same directory:

    .venv/bin/python bin/cool_down.py bits_per_byte
"""

import argparse
import math

import busrun

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("metric", help="an evaluator's metric, where lower is better")
parser.add_argument("--gain", type=float, default=0.02, help="the least improvement that counts")
parser.add_argument("--cuts", type=int, default=2, help="how often to halve the rate before stopping")
parser.add_argument("--trainer", default="trainer")
parser.add_argument("--evaluator", default="evaluator")
options = parser.parse_args()

try:
    with busrun.connect() as bus:
        bus.wait(options.evaluator, timeout=60)
        [trainer] = bus.wait(options.trainer, timeout=60)
        best, cuts = math.inf, 0
        for record in bus.metrics(options.evaluator, follow=True):
            if options.metric not in record.values:
                parser.error(f"{options.evaluator} reports {', '.join(record.values)}, not {options.metric}")
            score = record.values[options.metric]
            print(f"step {record.step}: {options.metric} = {score:.4f}")
            if score < best - options.gain:
                best = score
            elif record.step > trainer.step:  # Earlier scores say nothing of the last change.
                [trainer] = bus.status(options.trainer)
                if trainer.state in ("completed", "terminated"):
                    break
                if cuts == options.cuts:
                    [trainer] = bus.terminate(options.trainer)
                    print(f"no progress: terminated at step {trainer.step}, checkpoint in {trainer.checkpoint}")
                    break
                rate = trainer.params["lr"]
                assert isinstance(rate, float)
                [trainer], cuts = bus.set(options.trainer, {"lr": rate / 2}), cuts + 1
                print(f"stalled: lr is {rate / 2:.3g} from step {trainer.step}")
except busrun.BusrunError as error:
    parser.exit(1, f"{error}\n")

"""Its loader workers come from a fork server, as they do by default from Python 3.14 on."""

import multiprocessing
import subprocess

import torch

import busrun

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(20), num_workers=1)
    with busrun.attach(state={"model": model}, bus=False, checkpoint_dir="own") as run:
        for number in run.batches(loader):
            if number == 3:
                # From another process, since a worker obeys its own script's.
                subprocess.run(["sh", "-c", "kill -TERM 0"], check=False)
                # A child of the server's answers only for as long as the server does.
                (child := multiprocessing.Process(target=int)).start()
                child.join()
                assert all(each.is_alive() for each in multiprocessing.active_children())
                print(f"{len(multiprocessing.active_children())} loader worker is alive")

import pytest
import torch

import busrun
from tests.support import PATIENCE, assert_identical, in_background
from tests.trainer.parts import make, unbroken

pytestmark = pytest.mark.gpu


def train(device, stop_at=None, width=64, **attach):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout(), torch.nn.Linear(width, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    totals = {"loss": torch.zeros((), device=device)}
    with busrun.attach(
        state={"model": model, "optimizer": optimizer, "totals": totals}, resume="always", **attach
    ) as run:
        for _ in run.batches(range(10)):
            loss = model(torch.randn(8, width, device=device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals["loss"] += loss.detach()
            run.log(loss=loss)
            if run.step + 1 == stop_at:
                run.terminate("enough")
    return {key: value.cpu() for key, value in (model.state_dict() | totals).items()}


def test_log_never_synchronises_and_takes_the_value_of_its_moment(live):
    counter = torch.zeros((), device="cuda")
    with busrun.attach(state={}, bus=live.path) as run:
        for _ in run.batches(range(50)):
            counter += 1
            torch.cuda.set_sync_debug_mode("error")
            try:
                run.log(counter=counter)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert [record.values["counter"] for record in live.client.metrics()] == list(range(1, 51))


def test_a_resume_is_exact_with_cudas_random_state(tmp_path):
    train("cuda", stop_at=4, checkpoint_dir=tmp_path)
    assert_identical(train("cuda", checkpoint_dir=tmp_path), train("cuda"))


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_loads_on_another_device(tmp_path, first, second):
    train(first, stop_at=4, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="the kind of device"):
        finished = train(second, checkpoint_dir=tmp_path)
    assert_identical(train(second, checkpoint_dir=tmp_path), finished)


def test_offload_frees_the_gpu_and_changes_nothing(live):
    unbroken = train("cuda", width=4096)
    worker = in_background(train, "cuda", width=4096, bus=live.path, start_interrupted=True)
    live.client.wait("trainer", state="interrupted")
    live.client.step("trainer", 3)
    before, weights = torch.cuda.memory_reserved(), live.client.weights("trainer")
    [held] = live.client.interrupt("trainer", offload=True)
    assert held.gpu_memory <= before - 4 * 4096 * 4096 * 4
    assert_identical(live.client.weights("trainer"), weights)
    live.client.resume("trainer")
    assert_identical(worker.result(PATIENCE), unbroken)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_trainer_takes_the_gpu_is_interrupted_exactly_and_gives_it_back(precision):
    expected = unbroken(2, precision=precision)
    trainer = make(precision=precision, metrics=["accuracy"], timers=True)
    assert trainer.device.type == "cuda"
    while trainer.outcome is None:
        trainer.run(2, steps=3)
    assert_identical(trainer.weights(), expected)
    on_cpu = make(precision=precision, metrics=["accuracy"], device="cpu")
    on_cpu.load_state_bytes(trainer.state_bytes())
    assert_identical(on_cpu.model.state_dict(), expected)
    trainer.terminate()
    moments = [each for state in trainer.optimizer.state.values() for each in state.values()]
    assert all(each.is_cpu for each in (*trainer.model.parameters(), *moments))


def test_a_profile_gives_kernels_to_the_passes_that_launched_them(live):
    model, inputs = torch.nn.Linear(4096, 4096, device="cuda"), torch.randn(8192, 4096, device="cuda")
    with busrun.attach(state={"model": model}, bus=live.path) as run:
        answer = in_background(lambda: (live.client.wait("trainer", step=3), live.client.profile("trainer"))[1])
        for _ in run.batches(range(100_000)):
            model(inputs).sum().backward()
            # The host spends the step here.
            model.bias.grad.sum().item()
            if answer.done():
                break
    seconds = answer.result()[0]["seconds"]
    assert min(seconds["forward"], seconds["backward"]) > seconds["other"]

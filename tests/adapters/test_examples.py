import pytest

from tests.support import write_examples


@pytest.mark.parametrize("framework", ["ignite", "monai", "lightning", "transformers"])
def test_the_manuals_diff_puts_the_job_on_the_bus(jobs, live, tmp_path, framework):
    write_examples(tmp_path)
    jobs.start("run_example", script=f"with_{framework}.py", bus=live.path).results()
    assert [(each.state, each.step) for each in live.client.status()] == [("completed", 6)]
    assert [each.step for each in live.client.metrics() if "loss" in each.values] == [1, 2, 3, 4, 5, 6]
    if framework == "ignite":
        jobs.start("run_example", script="score_with_ignite.py", bus=live.path).results()
        assert [(each.step, list(each.values)) for each in live.client.metrics("evaluator")] == [(6, ["accuracy"])]

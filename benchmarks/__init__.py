"""busrun beside its baselines. `bin/bench` runs these, and docs/benchmarks.md holds the current table."""

"""The benchmark harness. `bench/run` starts it, and docs/benchmarks.md gives the method."""

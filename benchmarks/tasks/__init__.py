"""The models and data that the benchmarks train. `base` has the loop that they share."""

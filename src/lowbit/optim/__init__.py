"""The optimizers: a base class, and one file for each algorithm."""

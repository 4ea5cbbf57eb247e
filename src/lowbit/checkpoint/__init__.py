"""Checkpoints: `entry` is one parameter's state, `importer` and `exporter` whole state dicts."""

#: Every parameter group carries the version of the checkpoint format under this key.
VERSION_KEY = "lowbit_format"
VERSION = 1

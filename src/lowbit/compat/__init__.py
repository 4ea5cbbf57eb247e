"""Other libraries' interfaces on lowbit's optimizers: `from lowbit.compat import bitsandbytes`."""

"""The gradient modes, which take each gradient as soon as backward has completed it."""

"""The gradient modes, which put something smaller in `.grad` as soon as backward has filled it."""

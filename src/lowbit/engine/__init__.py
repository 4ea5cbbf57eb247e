"""The step: rules are traced into kernels, and a prepared program runs those."""

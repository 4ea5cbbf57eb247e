"""What a kernel is written in: expressions, rounding noise, and the layout of rows and blocks."""

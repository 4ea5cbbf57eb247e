"""The command line. `main` has the entry point, and each command has a file."""

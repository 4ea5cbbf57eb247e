"""All that an optimizer knows of the libraries that wrap it or call it, with a file for each."""

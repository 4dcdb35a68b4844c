"""One reader for each file format, and the errors that name what is wrong with a file."""

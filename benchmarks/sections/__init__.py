"""One module for each section. Each has `run(report, scratch, rounds)`."""

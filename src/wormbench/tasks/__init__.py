"""One folder for each built-in task."""

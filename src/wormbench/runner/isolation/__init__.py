"""Keep a local worker from the test data, and from the files that other workers write."""

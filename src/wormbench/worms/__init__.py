"""Read worm recordings, and build a benchmark of animals in folds from them."""

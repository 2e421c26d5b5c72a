"""Read and write the worm dataset."""

"""Start workers as local processes, or in Docker or Apptainer containers."""

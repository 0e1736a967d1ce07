"""A gallery on disk: its state, the log that the state is replayed from, and the files that the log names."""

"""One module a verb. Each function has the command line's argument names."""

"""Images of records, runs and results, for notebooks and the report."""

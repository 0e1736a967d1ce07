"""What both packages use: storage, safe outputs, tables, errors and progress."""

"""Roll-ups of the event log, which outlast it, and the reports that are read from them."""

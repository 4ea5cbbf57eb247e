"""Parameters that are cut between ranks: all that knows of DTensor."""

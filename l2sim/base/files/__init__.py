"""Reading files as people and spreadsheets save them, and writing files without losing any."""

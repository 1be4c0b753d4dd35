"""A synchronization job's file, and the data that it names."""

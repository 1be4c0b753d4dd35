"""Files in and out: a module for each format, and `loading`, which tells them apart."""

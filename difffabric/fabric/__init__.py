"""Hosts, switches and links; routes and buffers. NumPy, on the host."""

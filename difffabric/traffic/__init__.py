"""All traffic is a graph of messages. NumPy, on the host."""

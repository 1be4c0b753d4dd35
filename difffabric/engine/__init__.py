"""The jitted model: a scenario as arrays, the step, the loop, and results."""

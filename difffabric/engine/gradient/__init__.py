"""What exists only for gradients."""

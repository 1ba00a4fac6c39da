"""Between tables and TensorDicts. Nothing here is public."""

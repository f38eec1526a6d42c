"""Labels, pictures and batches."""

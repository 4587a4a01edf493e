"""What runs in each training process: the dataset, the loader, and the session behind it."""

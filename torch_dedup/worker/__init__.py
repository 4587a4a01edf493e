"""What runs in a DataLoader worker, or in the training process if there are none: read, hash, hold, collate."""

"""What runs on one thread of rank 0: the schedule, the two-stage set and the log of the whole job."""

"""Process groups, and joining the ranks that MPI started."""

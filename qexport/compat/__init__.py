"""What differs between the releases of each dependency, and the reads of their private state."""

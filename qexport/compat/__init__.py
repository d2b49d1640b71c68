"""What differs between the releases of each dependency, in one module for each."""

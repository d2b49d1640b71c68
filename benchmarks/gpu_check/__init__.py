"""`make gpu-check`. It imports only the standard library, since it installs the rest."""

"""One export from many ranks: they agree on a plan, encode what they hold and exchange bytes."""

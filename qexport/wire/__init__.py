"""What trainer and engine agree on: every format that is sent or stored."""

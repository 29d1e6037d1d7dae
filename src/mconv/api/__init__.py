"""The functions behind the commands, one module each, so that a command imports only what it uses."""

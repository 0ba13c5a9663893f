"""The process: its settings, its sockets and its word with systemd."""

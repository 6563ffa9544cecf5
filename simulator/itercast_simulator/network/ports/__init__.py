"""A network whose ranks share no links: each owns one port per dimension."""

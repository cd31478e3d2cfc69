"""The host side of each op: it picks a kernel and its constants from the shapes, and never from timing."""

"""The public classes. They check arguments and hold no algorithm."""

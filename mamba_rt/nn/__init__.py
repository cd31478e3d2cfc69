"""The model definitions. They call ops on the backend that they are handed, and never know which it is."""

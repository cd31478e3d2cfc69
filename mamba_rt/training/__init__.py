"""A training run, from its YAML file to its folder. `commands` is the way in."""

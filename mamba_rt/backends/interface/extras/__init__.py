"""The ops that only the Dragon, ternary weights and the operator library use."""

"""How one parameter's slots, weight and shards are stored, checked and converted."""

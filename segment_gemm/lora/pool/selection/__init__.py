"""Which adapter each row has: from the names in a `use` block to the slot of each token."""

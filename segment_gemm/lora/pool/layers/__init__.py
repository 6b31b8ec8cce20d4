"""What the pool adds to each kind of layer in a forward."""

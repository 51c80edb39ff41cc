"""How each kind of object is copied and restored: modules, optimizers, random generators and plain values."""

"""What every call shares: the driver, its limits, ranks, observers and checkpoints. It knows no algorithm."""

"""What the scenario commands and `mpool conform` share."""

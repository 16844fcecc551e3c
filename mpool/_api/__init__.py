"""The classes that programs use, and the teardown that ends them."""

"""What takes the place of a GPU in these tests. None of it is part of the product."""

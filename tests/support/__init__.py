"""What the tests share. The references here have no code in common with nonlin."""

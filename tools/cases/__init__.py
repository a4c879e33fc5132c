"""Small models and functions that the tests export and that generate the support table."""

"""A buffer's fields, and the roles that they have."""

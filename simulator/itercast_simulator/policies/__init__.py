"""A whole policy, by the names that a user gives, and the registration of users' own."""

"""Takes the prints that a user gives through a front end, one by one or many at a time."""

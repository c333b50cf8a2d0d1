"""The command line: one thin module a command, which imports its library only when it runs."""

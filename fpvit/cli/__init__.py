"""Defines the command line, with one thin module for each command.

A command's module imports its library only when it runs, and its docstring is the command's help.
"""

"""Defines the command line, with one module for each subject.

A command is a table of flags over a function, which gets each flag as a keyword and mostly hands it
on to a public function. Libraries are imported only when a command runs, so that help is instant.
"""
